"""What every `Generator` must do. An engine's tests subclass this, and give it `engine`."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers.tiny import (
    NEVER,
    SOMETIMES,
    add_requests,
    drain,
    make_tokenizer,
    naive_logprobs,
    run_engine,
    save_tiny,
    stock_model,
    token_ids,
)

from ramet.inference.base import SamplingParams
from ramet.types import GroupSampling

PROMPTS = [[1, 5, 6, 7], [1, *range(50, 80)], [9, 9]]
WIDE_HEADS = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128}
"""The narrowest that vLLM's attention takes."""
OPINIONS = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}


def complete(engine, params):
    engine.add_request(0, (1, 2, 3), params)
    return drain(engine, 1, 1)[0][0]


def assert_scored_by(model, groups, temperature=1.0):
    for prompt, group in zip(PROMPTS, groups, strict=True):
        wanted = naive_logprobs(model, [(prompt, c.token_ids) for c in group], temperature)
        for completion, row in zip(group, wanted, strict=True):
            assert completion.logprobs == pytest.approx(row.tolist(), abs=2e-3)


class GeneratorContract:
    """`engine` runs the model in `path`, in fp32, and decodes with `self.decode`."""

    decode = staticmethod(make_tokenizer().decode)

    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, tmp_path_factory):
        """Its saved sampling settings must be ignored."""
        folder = tmp_path_factory.mktemp("contract")
        return save_tiny(folder, generation=OPINIONS, initializer_range=0.1, **WIDE_HEADS)

    @pytest.fixture
    def stock(self, engine, path):
        model = stock_model(path).requires_grad_(False)
        engine.update_weights(model.named_parameters())
        return model

    @pytest.mark.parametrize("cut", [{}, {"top_p": 0.7}, {"top_k": 3}, {"min_p": 0.3}])
    def test_logprobs_are_after_the_temperature_and_before_any_cut(self, engine, stock, cut):
        groups = run_engine(engine, PROMPTS, GroupSampling(4, 12, 0.7, **cut))
        assert_scored_by(stock, groups, 0.7)

    @pytest.mark.parametrize("top_k", [0, 3])
    def test_tokens_are_drawn_from_the_tempered_softmax(self, engine, stock, top_k):
        [group] = run_engine(engine, PROMPTS[:1], GroupSampling(600, 1, 0.5, top_k=top_k))
        probs = (stock(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.5).softmax(-1)
        best = probs.topk(3)
        shares = best.values / best.values.sum() if top_k else best.values
        counts = Counter(completion.token_ids[0] for completion in group)
        for token, p in zip(best.indices.tolist(), shares.tolist(), strict=True):
            assert abs(counts[token] / 600 - p) < 4 * (p * (1 - p) / 600) ** 0.5
        assert (len(counts) == 3) == bool(top_k)

    def test_min_p_leaves_the_tokens_near_the_likeliest_after_the_temperature(self, engine, stock):
        [group] = run_engine(engine, PROMPTS[:1], GroupSampling(300, 1, 0.5, min_p=0.2))
        probs = (stock(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.5).softmax(-1).tolist()
        kept = {token for token, p in enumerate(probs) if p >= 0.2 * max(probs)}
        assert 1 < len(kept) < 20
        assert {completion.token_ids[0] for completion in group} == kept

    def test_greedy_decoding_takes_the_likeliest_tokens(self, engine, stock):
        [group] = run_engine(engine, PROMPTS[:1], GroupSampling(2, 9, 0), ends=NEVER)
        tokens = list(PROMPTS[0])
        for _ in range(9):
            tokens.append(int(stock(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert [list(completion.token_ids) for completion in group] == [tokens[4:]] * 2

    def test_samples_differ_within_a_group_and_between_seeds_and_repeat(self, engine, stock):
        first, again, other = (
            token_ids(run_engine(engine, PROMPTS, GroupSampling(8, 10), seed=seed, ends=NEVER))
            for seed in (1, 1, 2)
        )
        assert first == again
        assert all(len(set(group)) == 8 for group in first)
        assert not set(first[0]) & set(other[0])

    def test_a_completion_ends_with_its_first_end_token_or_is_truncated(self, engine, stock):
        before = engine.generated
        [group] = run_engine(engine, PROMPTS[:1], GroupSampling(32, 6))
        for completion in group:
            *start, last = completion.token_ids
            assert not SOMETIMES & set(start)
            assert completion.truncated == (last not in SOMETIMES)
            assert len(start) == 5 or not completion.truncated
        assert {completion.truncated for completion in group} == {True, False}
        assert engine.generated - before == sum(len(c.token_ids) for c in group)

    def test_a_stop_text_ends_a_completion_with_the_token_that_completes_it(self, engine, stock):
        params = SamplingParams(60, (3,))
        whole = complete(engine, params).token_ids
        texts = (self.decode(whole[end - 2 : end]) for end in range(5, 50))
        stop = next(text for text in texts if len(text) == 2 and text.isascii())
        end = next(end for end in range(60) if stop in self.decode(whole[:end]))
        stopped = complete(engine, replace(params, stop=(stop,)))
        assert (stopped.token_ids, stopped.truncated) == (whole[:end], False)

    def test_a_continued_request_keeps_what_was_written(self, engine, stock):
        start = complete(engine, SamplingParams(7, (7,)))
        whole = complete(engine, SamplingParams(15, (7,), written=start))
        assert (whole.token_ids[:7], len(whole.token_ids)) == (start.token_ids, 15)
        [wanted] = naive_logprobs(stock, [((1, 2, 3), whole.token_ids)])
        assert whole.logprobs == pytest.approx(wanted.tolist(), abs=2e-3)

    def test_more_prompt_tokens_than_one_pass_takes(self, engine, stock):
        prompts = [[first, *range(10, 250)] for first in range(40)]
        groups = run_engine(engine, prompts, GroupSampling(1, 2), ends=NEVER)
        pairs = [(prompt, reply.token_ids) for prompt, [reply] in zip(prompts, groups, strict=True)]
        wanted = torch.stack(naive_logprobs(stock, pairs))
        assert (torch.tensor([reply.logprobs for [reply] in groups]) - wanted).abs().max() < 2e-3

    @pytest.mark.parametrize("observation", [1, 40])
    def test_later_turns_follow_their_history(self, engine, stock, observation):
        """One history is rewritten after two tokens, as by a template that strips thinking."""
        prompt, histories = tuple(PROMPTS[1]), [()] * 6
        for turn in range(3):
            for id, history in enumerate(histories):
                params = SamplingParams(3 + 3 * id, (id // 2,), history=history, later_tokens=99)
                engine.add_request(id, prompt, params)
            [replies] = drain(engine, 1, 6)
            pairs = [(prompt + h, r.token_ids) for h, r in zip(histories, replies, strict=True)]
            for reply, row in zip(replies, naive_logprobs(stock, pairs), strict=True):
                assert reply.logprobs == pytest.approx(row.tolist(), abs=2e-3)
            told = tuple(range(10 + turn, 10 + turn + observation))
            histories = [h + r.token_ids + told for h, r in zip(histories, replies, strict=True)]
            histories[5] = histories[5][:2] + told

    def test_requests_can_be_added_while_others_run(self, engine, stock):
        """The later ones are longer, and one has another temperature."""
        batches = [
            (PROMPTS[0], GroupSampling(3, 9)),
            (PROMPTS[1] * 3, GroupSampling(3, 70)),
            (PROMPTS[0], GroupSampling(3, 9, 0.5)),
        ]
        actual = {}
        for number, (prompt, sampling) in enumerate(batches):
            add_requests(engine, [prompt], sampling, ends=NEVER, first=3 * number)
            actual |= engine.step()
        for _ in range(300):
            actual |= engine.step()
        alone = [
            run_engine(engine, [prompt], sampling, ends=NEVER)[0] for prompt, sampling in batches
        ]
        # Another batch rounds differently, which can move a rare draw to the next token.
        wanted = [completion.token_ids for group in alone for completion in group]
        assert sum(actual[number].token_ids == wanted[number] for number in range(9)) >= 8

    @pytest.mark.parametrize("sleeps", [False, True])
    def test_nothing_of_the_old_weights_outlives_an_update(self, engine, stock, sleeps):
        """The prompts are the same, so a stale prefix cache would show."""
        run_engine(engine, PROMPTS, GroupSampling(2, 4))
        torch.manual_seed(1)
        for weight in stock.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
        engine.update_weights(stock.named_parameters())
        if sleeps:
            engine.sleep()
        assert_scored_by(stock, run_engine(engine, PROMPTS, GroupSampling(2, 8)))
