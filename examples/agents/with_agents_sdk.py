"""An agent on OpenAI's Agents SDK, as a command. It imports nothing of ramet.

task.agent = "command:python examples/agents/with_agents_sdk.py"
"""

import json
import os
import sys
from pathlib import Path

import agents

agents.set_tracing_disabled(True)  # Or it would upload each episode to OpenAI.
agents.set_default_openai_api("chat_completions")


@agents.function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


problem = json.load(sys.stdin)
agent = agents.Agent("calculator", instructions="Use the tool.", tools=[multiply], model="policy")
reply = agents.Runner.run_sync(agent, problem["question"]).final_output
Path(os.environ["RAMET_REWARD_FILE"]).write_text(json.dumps(str(problem["answer"]) in reply))
