// Greedy drafts from llama.cpp's MTP graph, fed as its speculative decoder feeds it, with an F32 cache.
//   MODEL DEPTH [ASSISTANT], with int32 tokens on stdin and DEPTH rows of logits on stdout
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

using Row = std::vector<float>;

static void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

// Decodes one token, with `state` if the context is the head's, and returns the state that it hands on.
static Row step(llama_context* context, llama_token token, llama_pos position, const Row* state) {
    llama_batch_ext* batch = llama_batch_ext_init(context);
    int at = llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, at, &position);
    llama_batch_ext_set_output_logits(batch, at, true);
    require(!state || llama_batch_ext_set_embd_state(batch, at, {state->data(), 1, state->size()}),
            "no state is taken");
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "cannot decode");
    llama_batch_ext_free(batch);
    const float* out = llama_get_embeddings_nextn_ith(context, at);
    return Row(out, out + llama_model_n_embd_out(llama_get_model(context)));
}

int main(int argc, char** argv) {
    require(argc == 3 || argc == 4, "give a model, a depth, and perhaps an assistant");
    bool has_assistant = argc == 4;
    std::vector<llama_token> tokens;
    for (llama_token token; fread(&token, sizeof token, 1, stdin);) tokens.push_back(token);
    int count = tokens.size(), depth = atoi(argv[2]);

    llama_backend_init();
    auto loading = llama_model_default_params();
    loading.load_mtp = true;
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    llama_model* head_model = has_assistant ? llama_model_load_from_file(argv[3], loading) : model;
    require(model && head_model, "cannot load the model");
    auto params = llama_context_default_params();
    params.n_ctx = (count + depth + 255) / 256 * 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context* trunk = llama_init_from_model(model, params);
    params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    params.ctx_other = trunk;
    llama_context* head = llama_init_from_model(head_model, params);
    require(trunk && head, "cannot create the contexts");
    llama_set_embeddings_nextn(trunk, true, false);
    llama_set_embeddings_nextn(head, true, true);

    Row state(llama_model_n_embd_out(model), 0.0f);
    for (int i = 0; i < count - 1; i++) {
        if (!has_assistant) step(head, tokens[i], i, &state);
        state = step(trunk, tokens[i], i, nullptr);
    }
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_token token = tokens.back();
    for (int i = 0; i < depth; i++) {
        state = step(head, token, count - 1 + (has_assistant ? 0 : i), &state);
        const float* logits = llama_get_logits_ith(head, 0);
        fwrite(logits, sizeof(float), vocabulary, stdout);
        token = std::max_element(logits, logits + vocabulary) - logits;
    }
}
