// Searches the responses from before and after training.
{
  const PAGE = 50;
  const [form, list, more, count, data] = ["#evaluation-filter", "#problems", "#more", "#count", "#data"].map(name => document.querySelector(name));
  const problems = JSON.parse(data.textContent);
  const searched = problems.map(({ id, text, gold, responses }) => [id, text, gold, ...responses.map(each => each.text)].join("\n").toLowerCase());
  let matches;
  function article({ id, text, pictures, gold, responses }) {
    const shown = responses.map(({ arm, step, verdict, text }) =>
      element("div", "", element("small", "", `${form.arm.hidden ? "" : `${arm}: `}step ${step} · `, element("b", verdict, verdict)), element("pre", "", text)));
    const answer = gold ? [element("pre", "gold", element("small", "", "Gold answer: "), gold)] : [];
    return element("article", "", element("small", "id", id), ...gallery(pictures), element("pre", "", text), ...answer, element("div", "responses", ...shown));
  }
  function showMore() {
    list.append(...matches.slice(list.children.length, list.children.length + PAGE).map(article));
    more.hidden = list.children.length === matches.length;
  }
  function filter() {
    const words = form.words.value.toLowerCase().split(/\s+/);
    const [outcome, arm] = [form.outcome.value, form.arm.value];
    const fits = ({ outcomes }) => !outcome || (arm ? [outcomes[arm]] : Object.values(outcomes)).includes(outcome);
    matches = problems.filter((problem, i) => fits(problem) && words.every(word => searched[i].includes(word)));
    count.textContent = `${matches.length} of ${problems.length}`;
    list.replaceChildren();
    showMore();
  }
  more.onclick = showMore;
  for (const outcome of [...new Set(problems.flatMap(problem => Object.values(problem.outcomes)))].sort()) form.outcome.add(new Option(outcome));
  keepInAddress(form, filter);
}
