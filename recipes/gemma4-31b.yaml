# Gemma 4 31B as GGUF, ONNX and OpenVINO. Only the GGUF target has its vision encoder.
source: google/gemma-4-31B-it

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
