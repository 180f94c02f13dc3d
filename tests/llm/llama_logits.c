/* llama.cpp's tokens for a text, and the logits after each: a.out MODEL CONTEXT TEXT TOKENS LOGITS */

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 6) return 2;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = atoi(argv[2]);
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);

    struct llama_batch batch = llama_batch_init(params.n_ctx, 0, 1);
    int count = batch.n_tokens =
        llama_tokenize(vocabulary, argv[3], strlen(argv[3]), batch.token, params.n_ctx, true, true);
    for (int n = 0; n < count; n++) {
        batch.pos[n] = n;
        batch.seq_id[n][0] = 0;
        batch.n_seq_id[n] = batch.logits[n] = 1;
    }
    if (!context || count < 1 || llama_decode(context, batch)) return 1;
    size_t row = llama_vocab_n_tokens(vocabulary) * sizeof(float);
    fwrite(batch.token, sizeof *batch.token, count, fopen(argv[4], "wb"));
    fwrite(llama_get_logits(context), row, count, fopen(argv[5], "wb"));
    return 0;
}
