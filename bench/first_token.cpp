// Has llama.cpp load a GGUF file, read a prompt and print one token. Its own programs also warm up and parse far more.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "llama.h"

int main(int count, char **arguments) {
    if (count != 4) return 2;
    const char *file = arguments[1], *prompt = arguments[3];
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(file, llama_model_default_params());
    if (!model) return 2;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = atoi(arguments[2]);
    llama_context *context = llama_init_from_model(model, settings);
    const llama_vocab *vocabulary = llama_model_get_vocab(model);
    llama_token tokens[256];
    int length = llama_tokenize(vocabulary, prompt, strlen(prompt), tokens, 256, true, false);
    if (!context || length < 1 || llama_decode(context, llama_batch_get_one(tokens, length))) return 2;
    const float *logits = llama_get_logits_ith(context, -1);
    llama_token best = std::max_element(logits, logits + llama_vocab_n_tokens(vocabulary)) - logits;
    char text[256];
    printf("%.*s\n", llama_token_to_piece(vocabulary, best, text, sizeof text, 0, true), text);
    fflush(stdout);
}
