"""Programs that know only onnxruntime. Each runs in its own environment, and prints what it has found as JSON.

python programs.py NAME onnxruntime|relay_onnx [ARGUMENT ...]
"""

import io
import json
import os
import sys
from pathlib import Path

SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Compilers turn models into libraries, ahead of time."]


def _picture(lines, size):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", size, "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((12, 10 + 60 * row), line, "black", ImageFont.load_default(36))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def magika():
    from magika import Magika

    root = Path(__file__).parents[1]
    names = ["README.md", "Makefile", "pyproject.toml", "docs/speed.svg", "relay_onnx/api.py", "tests/runtime/state.c"]
    results = Magika().identify_paths([root / name for name in names])
    return [[str(result.output.label), result.score] for result in results]


def rapidocr():
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR()
    pages = [_picture(SENTENCES, (1000, 140)), _picture(["Invoice 2041", "Total: 318.75", "Thank you"], (400, 200))]
    return [[[text, float(score), box] for box, text, score in engine(page)[0]] for page in pages]


def ddddocr():
    from ddddocr import DdddOcr

    captchas = [_picture([text], (160, 64)) for text in ("x7k2p", "48315", "hWm9")]
    readers = DdddOcr(show_ad=False), DdddOcr(beta=True, show_ad=False)
    boxes = DdddOcr(det=True, ocr=False, show_ad=False).detection(captchas[0])
    return [[reader.classification(captcha) for captcha in captchas] for reader in readers] + [boxes]


def speak(voice, recording):
    """Piper, without its noise. A pause follows each sentence."""
    import wave

    import numpy as np
    from piper import PiperVoice, SynthesisConfig

    chunks = list(
        PiperVoice.load(voice).synthesize(" ".join(SENTENCES), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    )
    with wave.open(recording, "wb") as file:
        file.setparams((1, 2, chunks[0].sample_rate, 0, "NONE", ""))
        for chunk in chunks:
            file.writeframes(chunk.audio_int16_bytes + bytes(2 * chunk.sample_rate))
    return [[len(chunk.audio_float_array), float(np.std(chunk.audio_float_array))] for chunk in chunks]


def detect_speech(recording):
    from faster_whisper import decode_audio
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    return get_speech_timestamps(decode_audio(recording), VadOptions(min_silence_duration_ms=300, speech_pad_ms=30))


def embed(repository):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer, pipeline

    model = ORTModelForFeatureExtraction.from_pretrained(repository, subfolder="onnx", file_name="model.onnx")
    extractor = pipeline("feature-extraction", model=model, tokenizer=AutoTokenizer.from_pretrained(repository))
    return [tokens[0][0] for tokens in extractor(SENTENCES)]


def generate(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer, pipeline

    model = ORTModelForCausalLM.from_pretrained(folder)
    generator = pipeline("text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(folder))
    texts = []
    for model.use_io_binding in (False, True):
        texts.append(generator("The capital of France is", max_new_tokens=16, do_sample=False)[0]["generated_text"])
    return texts


def main(name, engine, *arguments):
    if engine == "relay_onnx":
        sys.path += json.loads(os.environ["RELAY_ONNX_PATH"])  # last, so that the program keeps its own packages
        import relay_onnx.ort

        relay_onnx.ort.install()
    import onnxruntime

    models = []
    create = onnxruntime.InferenceSession.__init__

    def creating(session, model, *options, **named):
        models.append(os.fspath(model))
        create(session, model, *options, **named)

    onnxruntime.InferenceSession.__init__ = creating
    answer = globals()[name](*arguments)
    is_real_loaded = "libonnxruntime" in (maps := Path("/proc/self/maps").read_text()) or "onnxruntime_pybind" in maps
    print(json.dumps({"answer": answer, "models": models, "is_real_loaded": is_real_loaded}))


if __name__ == "__main__":
    del sys.path[0]  # the benchmarks' own modules would hide the programs' packages
    main(*sys.argv[1:])
