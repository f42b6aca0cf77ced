# AquilaChat for llama.cpp. The checkpoint has no chat template, so the recipe names one.
source: {path: BAAI/AquilaChat-7B, chat_template: aquila-chat}

targets:
  f16: {format: gguf, type: f16}
  q4_0: {format: gguf, type: Q4_0}
