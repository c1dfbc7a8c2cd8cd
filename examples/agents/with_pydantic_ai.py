"""An agent on Pydantic AI, as a command. It imports nothing of ramet, and sends no telemetry.

task.agent = "command:python examples/agents/with_pydantic_ai.py"
"""

import json
import os
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel

Agent.instrument_all(False)
agent = Agent(OpenAIChatModel("policy"), instructions="Use the tool.")


@agent.tool_plain
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


problem = json.load(sys.stdin)
reply = agent.run_sync(problem["question"]).output
Path(os.environ["RAMET_REWARD_FILE"]).write_text(json.dumps(str(problem["answer"]) in reply))
