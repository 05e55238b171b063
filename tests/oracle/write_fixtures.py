"""Has transformers write the tests' checkpoints and expected values. It never runs kengine.

pip install -r tests/oracle/requirements.txt pyarrow compressed-tensors==0.21.0 tiktoken
python tests/oracle/write_fixtures.py [PART ...]

The parts whose names start with `gguf` also need the llama.cpp that bench/setup builds.
"""

import sys

import chats
import families
import generation
import gguf_families
import gguf_vocabularies
import gradients
import head_sizes
import llama_cpp
import llama_tools
import measurement
import precision
import published
import tiktoken_file
import torch

PARTS = {
    "checkpoints": generation.write_checkpoints,
    "hooks": generation.write_hooks,
    "text": generation.write_text,
    "chats": chats.write_chats,
    "granite": generation.write_granite,
    "scores": measurement.write_scores,
    "manifest": measurement.write_manifest,
    "precision": precision.write_precision,
    "families": families.write_families,
    "gradients": gradients.write_gradients,
    "long": families.write_long,
    "formats": families.write_formats,
    "published": published.write_published,
    "head_sizes": head_sizes.write_head_sizes,
    "tiktoken": tiktoken_file.write_tiktoken,
    "gguf": llama_cpp.write_gguf,
    "llama_tools": llama_tools.write_llama_tools,
    "gguf_families": gguf_families.write_gguf_families,
    "gguf_vocabularies": gguf_vocabularies.write_gguf_vocabularies,
    "smol": families.write_smol,
}

if __name__ == "__main__":
    with torch.no_grad():
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
