"""Run one chat turn with each vendor's library, using none of our code but the AMX guard."""

import json

import onnxruntime_genai
import openvino_genai

from converters.gguf.engine import Llama

MAX_TOKENS = 40


def chat_gguf(folder, messages):
    llama = Llama(str(next(folder.glob("*.gguf"))), n_ctx=256, verbose=False)
    reply = llama.create_chat_completion(messages, temperature=0, max_tokens=MAX_TOKENS)
    assert reply["choices"][0]["finish_reason"] == "stop"
    return reply["choices"][0]["message"]["content"]


def chat_onnx(folder, messages):
    model = onnxruntime_genai.Model(str(folder))
    tokenizer = onnxruntime_genai.Tokenizer(model)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages)))
    parameters = onnxruntime_genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + MAX_TOKENS, do_sample=False)
    generator = onnxruntime_genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    reply = generator.get_sequence(0)[len(prompt) :]
    assert len(reply) < MAX_TOKENS
    return tokenizer.decode(reply)


def chat_openvino(folder, messages):
    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    reply = pipeline.generate(
        openvino_genai.ChatHistory(messages), max_new_tokens=MAX_TOKENS, do_sample=False
    )
    assert reply.perf_metrics.get_num_generated_tokens() < MAX_TOKENS
    return reply.texts[0]


CHAT = {"gguf": chat_gguf, "onnx": chat_onnx, "openvino": chat_openvino}
