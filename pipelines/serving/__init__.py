"""This package runs an artifact as a terminal chat, or behind the OpenAI API. It needs no torch.

A request to the server passes through these modules:

1. `server` receives it, `access` checks its Host and Origin, and `requests` validates its body.
2. `worker` sends it to the engine's process, where `prepare` tokenizes the prompt (`prompts`,
   `tool_prompts`) and compiles its grammars (`grammars`, `xml_arguments`).
3. `replies` decodes the completion, with `sampling` and `constrained_decoding`.
4. `output_parser` and `tool_parsers` split off reasoning and tool calls, and `responses` makes the
   JSON.

`chat` uses only `prompts`, `replies` and `sampling`.
"""
