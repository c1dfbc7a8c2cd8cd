"""The judge as one of a task's rewards: what it is shown of a problem and of a response."""

import logging
from collections.abc import Callable, Sequence

from ramet.errors import UsageError
from ramet.interop.verl import gold_of
from ramet.judge.judge import Judge
from ramet.judge.questions import Case
from ramet.pictures import pictures_of
from ramet.rewards.inputs import GradeRequest
from ramet.rewards.records import message_text, transcript
from ramet.tasks.base import Task
from ramet.tasks.parsing import after_thinking
from ramet.tasks.prompts import build_messages
from ramet.types import Problem, Trajectory, Verdict

log = logging.getLogger(__name__)


def start_judging(
    judge: Judge, task: Task, requests: Sequence[GradeRequest]
) -> Callable[[], list[Verdict]]:
    """The responses are to one problem."""
    first = requests[0]
    case = read_case(judge, task, first.problem, first.trajectory)
    responses = [_shown(request.trajectory) for request in requests]
    return judge.start(case, responses, is_evaluation=first.is_evaluation)


def read_case(judge: Judge, task: Task, problem: Problem, played: Trajectory) -> Case:
    """The judge reads the prompt as the model was given it, but for a prompt family's line."""
    try:
        messages = (played.messages or ())[: played.num_prompt_messages]
        if not messages and not task.config.opener():
            messages = tuple(build_messages(task, problem))
        if pictures_of(messages):
            log.warning(
                "The judge is not shown the problems' pictures.", extra={"once": "judge's pictures"}
            )
        asked = "\n".join(f"[{message['role']}] {message_text(message)}" for message in messages)
        return judge.case(asked, problem.row, gold_of(task, problem.row))
    except (KeyError, ValueError) as error:
        reason = f"it has no column {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"The judge cannot grade {problem.id}: {reason}.") from None


def _shown(played: Trajectory) -> str:
    """Thinking is not judged, so that nothing presses on it."""
    if played.messages is None:
        text = after_thinking(played.response).strip()
    else:
        text = transcript(played.replies(), after_thinking)
    return f"{text}\n[The response was cut off here.]" if played.truncated else text
