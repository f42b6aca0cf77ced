# Gemma 3 4B as GGUF, ONNX and OpenVINO. Only the GGUF target has its vision encoder.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
source: google/gemma-3-4b-it

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
