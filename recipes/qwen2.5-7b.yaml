# Qwen2.5 7B as GGUF, ONNX and OpenVINO.
source: Qwen/Qwen2.5-7B-Instruct

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
