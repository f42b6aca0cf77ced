# Mistral 7B as GGUF, ONNX and OpenVINO.
source: mistralai/Mistral-7B-Instruct-v0.3

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
