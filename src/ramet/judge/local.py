"""A judge that runs in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from ramet.config.judge import JudgeConfig
from ramet.judge.questions import Question
from ramet.judge.rulings import Ruling
from ramet.models.chat_model import ChatModel
from ramet.tasks.parsing import after_thinking

TOKENS_A_SCORE = 8


class LocalJudge:
    """Collects the questions, and answers them in batches when the first answer is needed.

    It shares a device with the policy, so it does not run beside generation.
    """

    def __init__(self, config: JudgeConfig, device: str, *, trusted: bool) -> None:
        self._config = config
        self._model = ChatModel(config.model, device, trusted=trusted)
        self._waiting: list[tuple[Question, Callable[[Ruling], None], Future[Ruling]]] = []

    def start(self, question: Question, keep: Callable[[Ruling], None]) -> Callable[[], Ruling]:
        """`keep` is given the ruling as soon as there is one."""
        future = Future[Ruling]()
        self._waiting.append((question, keep, future))

        def wait() -> Ruling:
            while not future.done():
                self._answer_batch()
            return future.result()

        return wait

    def close(self) -> None:
        self._waiting.clear()

    def _answer_batch(self) -> None:
        batch = self._waiting[: self._config.concurrency]
        rulings = self._rule([question for question, _, _ in batch])
        del self._waiting[: len(batch)]
        for (_, keep, future), ruling in zip(batch, rulings, strict=True):
            keep(ruling)
            future.set_result(ruling)

    def _rule(self, questions: Sequence[Question]) -> list[Ruling]:
        """A reply without a verdict is given the start of its last line, and goes on from there."""
        prompts = [self._model.prompt(question.messages) for question in questions]
        replies = self._model.complete(prompts, self._config.max_tokens)
        texts = [reply.text for reply in replies]
        costs = [[reply] for reply in replies]
        unread = [
            index
            for index, reply in enumerate(replies)
            if reply.truncated or questions[index].read(reply.text) is None
        ]
        for index in unread:
            texts[index] = f"{texts[index].rstrip()}\n{questions[index].cue}"
        room = TOKENS_A_SCORE * max(question.num_responses for question in questions)
        endings = self._model.complete([prompts[i] + texts[i] for i in unread], room)
        for index, ending in zip(unread, endings, strict=True):
            texts[index] += ending.text.partition("\n")[0]
            costs[index].append(ending)
        rulings = []
        for question, text, parts in zip(questions, texts, costs, strict=True):
            scores, read = question.read(text), sum(part.prompt_tokens for part in parts)
            if scores is None:
                fault = "has no readable verdict" if after_thinking(text) else "is all thinking"
                text = f"Its reply {fault}: {text[-200:]!r}" if read else "It cannot read so much."
            written = sum(part.completion_tokens for part in parts)
            rulings.append(Ruling(scores, text, len(parts), read, written))
        return rulings
