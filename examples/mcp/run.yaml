# Needs the extra `mcp`. covey train examples/mcp/run.yaml
# The task of examples/tools, with its tool behind an MCP server that covey starts and stops.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: ../tools/names.csv, holdout: 16, transform: ../tools/lockers.py:ask}
tools: [{use: mcp, command: python, args: [server.py]}]
rewards: [../tools/lockers.py:found]
steps: 10
sampling: {max_tokens: 36}
eval_sampling: {temperature: 0}
limits: {turns: 2, tokens: 160}
optimizer: {lr: 2e-5}
