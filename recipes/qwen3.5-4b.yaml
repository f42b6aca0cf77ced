# Qwen3.5 4B as GGUF, ONNX and OpenVINO. Only the GGUF target has its vision encoder and draft head.
source: Qwen/Qwen3.5-4B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
