// Browses and searches the training rollouts. A response's texts at odd places are the model's.
{
  const PAGE = 10;
  const [form, list, more, count, shares, legend, data] = ["#training-filter", "#groups", "#more-groups", "#training-count", "#shares", "#shares-legend", "#training-data"].map(name => document.querySelector(name));
  const steps = JSON.parse(data.textContent).map(({ step, total, groups }) => ({
    step,
    total,
    responses: groups.flatMap(group => group.responses.map(([reward, advantage, correct, ...texts]) => ({ step, group, reward, advantage, correct, texts }))),
  }));
  const everyResponse = steps.flatMap(step => step.responses);
  const number = value => value.toLocaleString("en");
  let pattern, listed;

  function readPattern() {
    const text = form.pattern.value;
    return text && new RegExp(form.regex.checked ? text : text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  }

  function meanReward(responses) {
    const rewards = responses.map(response => response.reward).filter(reward => reward !== null);
    return rewards.length ? (rewards.reduce((a, b) => a + b) / rewards.length).toFixed(3) : "none";
  }

  function describe(responses, isWhole) {
    const counted = `${number(responses.length)} ${isWhole ? "" : "sampled "}responses`;
    if (!pattern) return `${counted}, with a mean reward of ${meanReward(responses)}.`;
    const [matching, others] = [true, false].map(wanted => responses.filter(response => response.matches === wanted));
    const rewards = matching.length ? ` Their mean reward is ${meanReward(matching)}, and the others' is ${meanReward(others)}.` : "";
    return `${number(matching.length)} of ${counted} match.${rewards}`;
  }

  function describeStep({ step, total, responses }) {
    const isWhole = responses.length === total;
    return `Step ${step}${isWhole ? "" : `, which has ${number(total)} responses`}: ${describe(responses, isWhole)}`;
  }

  function bar(step) {
    const share = step.responses.filter(response => response.matches).length / step.responses.length;
    const button = Object.assign(element("button", ""), { title: describeStep(step), tabIndex: -1, ariaPressed: form.step.value === `${step.step}` });
    button.style.setProperty("--share", share ? `max(2px, ${100 * share}%)` : "0%");
    button.onclick = () => {
      form.step.value = button.ariaPressed === "true" ? "" : step.step;
      form.oninput();
    };
    return button;
  }

  function marked(text) {
    const pieces = [];
    let end = 0;
    for (const match of pattern ? text.matchAll(pattern) : []) {
      if (!match[0]) continue;
      pieces.push(text.slice(end, match.index), element("mark", "", match[0]));
      end = match.index + match[0].length;
    }
    return element("span", "", ...pieces, text.slice(end));
  }

  function responseBox({ reward, advantage, correct, texts }) {
    const verdict = { true: "right", false: "wrong" }[correct];
    const figures = [reward === null ? "not graded" : `reward ${reward}`, ...(advantage === null ? [] : [`advantage ${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`])];
    const heading = element("small", "", ...(verdict ? [element("b", verdict, verdict), " · "] : []), figures.join(" · "));
    const parts = texts.map((text, i) => i % 2 ? marked(text) : element("span", "given", text));
    return element("div", "rollout", heading, element("pre", texts.some(Boolean) ? "" : "empty", ...parts));
  }

  function groupBox(responses) {
    const { step, group: { problem, prompt, pictures, gold } } = responses[0];
    const answer = gold ? [element("pre", "", element("small", "", "Gold answer: "), gold)] : [];
    const heading = element("details", "", element("summary", "", `Step ${step} · ${problem}`), element("pre", "", prompt));
    return element("div", "group", heading, ...gallery(pictures), ...answer, element("div", "responses", ...responses.map(responseBox)));
  }

  function showMore() {
    list.append(...listed.slice(list.children.length, list.children.length + PAGE).map(groupBox));
    more.hidden = list.children.length === listed.length;
  }

  function inOrder(responses) {
    const worth = response => response.reward ?? -Number.MAX_VALUE;
    if (form.order.value) responses.sort((a, b) => b.step - a.step);
    return form.order.value === "reward" ? responses.sort((a, b) => worth(b) - worth(a)) : responses;
  }

  function filter() {
    try {
      pattern = readPattern();
    } catch (error) {
      count.textContent = error.message;
      shares.replaceChildren();
      listed = [];
      list.replaceChildren();
      return showMore();
    }
    for (const response of everyResponse) response.matches = !pattern || response.texts.some((text, i) => i % 2 && text.search(pattern) >= 0);
    const chosen = steps.find(({ step }) => `${step}` === form.step.value);
    count.textContent = chosen ? describeStep(chosen) : describe(everyResponse, data.dataset.isWhole);
    shares.replaceChildren(...steps.map(bar));
    for (const part of [shares, legend]) part.style.display = pattern ? "" : "none";
    listed = [];
    for (const response of inOrder((chosen?.responses ?? everyResponse).filter(each => each.matches))) {
      if (listed.at(-1)?.[0].group === response.group) listed.at(-1).push(response);
      else listed.push([response]);
    }
    list.replaceChildren();
    list.scrollTop = 0;
    showMore();
  }

  const caption = `The share of each step's ${data.dataset.isWhole ? "" : "sampled "}responses that match, from 0 to 1. Click a step to list it.`;
  legend.append(...[`Step\u00a0${steps[0].step}`, caption, `Step\u00a0${steps.at(-1).step}`].map(text => element("span", "", text)));
  more.onclick = showMore;
  keepInAddress(form, filter);
}
