"""Agent frameworks, each installed on first use in an environment of its own in the dev cache."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from engines.installs import environment
from engines.progress import Progress
from tests.support.open_webui import dead_end
from tests.support.tools import conda_tool

PYTHON_PACKAGES = {
    "langchain": [
        "langchain==1.7.1",
        "langchain-openai==1.8.11",
        "langchain-anthropic==1.9.3",
        "langchain-ollama==1.2.0",
    ],
    "agents_sdk": ["openai-agents==0.30.0"],
    "lm_eval": ["lm-eval[api]==0.4.13", "transformers==5.27.1"],
}
AI_SDK = ["ai@7.1.5", "@ai-sdk/openai@4.0.133", "@ai-sdk/anthropic@4.0.119", "zod@4.6.7"]
NODE = "nodejs=26"  # The AI SDK needs a newer one than many machines have.

PROGRAMS = Path(__file__).parents[1] / "clients" / "programs"


def run(framework, gateway_url, folder, *args):
    """The JSON that a framework's program prints. It is told only where the gateway is."""
    command = _command(framework, folder)
    with dead_end() as nowhere:
        env = {
            "HOME": str(folder),
            "OPENAI_BASE_URL": f"{gateway_url}/v1",
            "ANTHROPIC_BASE_URL": gateway_url,
            "OLLAMA_HOST": gateway_url,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "-"),
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "HF_HUB_OFFLINE": "1",
            **dict.fromkeys(("http_proxy", "https_proxy"), nowhere),
            "no_proxy": "127.0.0.1",
            "NODE_USE_ENV_PROXY": "1",
        }
        done = subprocess.run([*command, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _command(framework, folder):
    name = f"tool-{framework.replace('_', '-')}"
    if framework in PYTHON_PACKAGES:
        requirements = [*PYTHON_PACKAGES[framework], "--compile-bytecode"]
        python = environment.python_environment(name, requirements, Progress())
        return [python, PROGRAMS / f"with_{framework}.py"]
    node = conda_tool(NODE, "node")
    home = environment.make(name, AI_SDK, lambda home: _npm_install(node, home), Progress())
    (folder / "node_modules").symlink_to(home / "node_modules")  # Node looks beside the program.
    return [node, shutil.copy(PROGRAMS / f"with_{framework}.mjs", folder)]


def _npm_install(node, folder):
    command = [node.with_name("npm"), "install", "--prefix", folder, *AI_SDK]
    flags = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    path = f"{node.parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([*command, *flags], env=os.environ | {"PATH": path}, check=True)
