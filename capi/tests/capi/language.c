/* Calls the functions for language models, rightly and wrongly. */

#include "expect.h"

static int32_t append(void *said, uint32_t id, const char *text, size_t length) {
  CHECK(id < 260 && strlen(text) == length);
  return strlen(strcat(said, text)) >= 4;
}

int main(void) {
  tk_language_model *model;
  tk_conversation *first, *second;
  tk_sampling *sampling;
  tk_tensor *prompt, *chat;
  tk_tensor_data tokens;
  const float *logits[2];
  size_t count;
  int32_t end;
  char said[16] = "";

  FAILS(tk_language_model_open("absent.gguf", 0, NULL, &model), "absent.gguf");
  OK(tk_language_model_open("model", 20, NULL, &model));
  FAILS(tk_language_model_encode_chat(model, &(tk_message){"u", NULL}, 1, &chat), "is NULL");
  OK(tk_language_model_encode_chat(model, &(tk_message){"u", "x"}, 1, &chat));
  OK(tk_tensor_get(chat, &tokens));
  CHECK(tokens.dtype == TK_U32 && tokens.shape[0] == 6);
  OK(tk_language_model_encode(model, "abcde", &prompt));
  OK(tk_tensor_get(prompt, &tokens));
  CHECK(tokens.shape[0] == 3);
  OK(tk_conversation_new(model, &first));
  tk_language_model_free(model);

  OK(tk_conversation_feed(first, tokens.data, 2));
  OK(tk_conversation_fork(first, &second));
  FAILS(tk_conversation_feed(first, (uint32_t[]){260}, 1), "token 260");
  OK(tk_sampling_new(&sampling));
  FAILS(tk_sampling_set(sampling, "top_k", "many"), "not a number");
  FAILS(tk_sampling_set(sampling, "colour", "red"), "no setting");
  OK(tk_sampling_set(sampling, "logit_bias.120", "900"));
  OK(tk_conversation_generate(first, tokens.data, 3, sampling, append, said, &end));
  CHECK(!strcmp(said, "xxxx") && end == TK_END_CALLBACK);
  said[0] = 0;
  OK(tk_sampling_set(sampling, "json_schema", "{\"const\": [1]}"));
  OK(tk_conversation_generate(first, tokens.data, 3, sampling, append, said, &end));
  CHECK(!strcmp(said, "[1]") && end == TK_END_JSON_COMPLETE);
  FAILS(tk_conversation_generate(first, tokens.data, 0, NULL, append, said, NULL), "no tokens");

  OK(tk_conversation_rewind(first, 2));
  OK(tk_conversation_logits(first, &logits[0], &count));
  OK(tk_conversation_logits(second, &logits[1], &count));
  CHECK(count == 260 && !memcmp(logits[0], logits[1], count * sizeof(float)));

  tk_sampling_free(sampling);
  tk_conversation_free(first);
  tk_conversation_free(second);
  tk_tensor_free(prompt);
  tk_tensor_free(chat);
  puts("passed");
  return 0;
}
