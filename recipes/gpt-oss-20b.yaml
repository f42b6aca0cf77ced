# gpt-oss 20B for llama.cpp. Its experts are copied as MXFP4, so the type is that of the rest.
source: openai/gpt-oss-20b

targets:
  q8_0: {format: gguf, type: Q8_0}
