/* tensorkiln: compile tensor graphs to native code, and call them.
 *
 * Errors. A function that can fail returns a tk_error, which is NULL for success, and which the
 * caller frees otherwise. It gives its result through its last parameter. A handle that it
 * gives there is NULL after a failure. A NULL argument is an error unless it is said to be allowed.
 *
 * Ownership. Each handle has one owner, who frees it; freeing NULL does nothing. Arguments are
 * borrowed for the call unless they are said to be consumed. What a function points you to inside a
 * handle lasts as long as that handle.
 *
 * Threads. Any number of threads may use a const handle at once. Text is UTF-8. */

#ifndef TENSORKILN_H
#define TENSORKILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
const char *tk_version(void);

/* ---- Errors ---- */

typedef struct tk_error tk_error;

/* What went wrong. Later releases may add kinds, so treat an unknown one as TK_ERROR_KIND_INVALID. */
enum tk_error_kind {
  TK_ERROR_KIND_NONE,               /* success */
  TK_ERROR_KIND_INVALID,            /* a malformed model, file, option or argument */
  TK_ERROR_KIND_UNSUPPORTED,        /* valid, but not for this release, build or processor */
  TK_ERROR_KIND_NEEDS_VALUE,        /* an input decides a rank or an axis */
  TK_ERROR_KIND_NOT_FOUND,          /* a file does not exist */
  TK_ERROR_KIND_IO,                 /* any other failure to read or write */
  TK_ERROR_KIND_ARGUMENT_MISMATCH,  /* a call's inputs or buffers do not fit the function */
  TK_ERROR_KIND_INDEX_OUT_OF_RANGE, /* during a call */
  TK_ERROR_KIND_CHECK_FAILED,       /* during a call, a size or a value failed the model's check */
  TK_ERROR_KIND_ENV_FUNC,           /* an EnvFunc failed */
  TK_ERROR_KIND_CANCELLED,
  TK_ERROR_KIND_OUT_OF_MEMORY,      /* or a call needs more than max_arena_bytes */
  TK_ERROR_KIND_INTERNAL            /* a bug in tensorkiln */
};

/* A tk_error_kind. */
int32_t tk_error_get_kind(const tk_error *error);
/* For a callback to return. */
tk_error *tk_error_new(const char *message);
/* "success" for NULL. */
const char *tk_error_message(const tk_error *error);
void tk_error_free(tk_error *error);

/* ---- Tensors ---- */

#ifndef TK_DTYPE_DEFINED
#define TK_DTYPE_DEFINED
/* The types of elements. A bool is one byte. */
enum tk_dtype {
  TK_BOOL, TK_I8, TK_I16, TK_I32, TK_I64, TK_U8, TK_U16, TK_U32, TK_U64,
  TK_F16, TK_BF16, TK_F32, TK_F64
};
#endif

/* Dense, row-major elements, which the library never writes. */
typedef struct tk_tensor tk_tensor;
typedef struct tk_tensor_list tk_tensor_list;

/* Where a tensor's elements are, and their shape. */
typedef struct tk_tensor_data {
  int32_t dtype; /* a tk_dtype */
  size_t rank;
  const int64_t *shape;
  const void *data;
  size_t bytes;
} tk_tensor_data;

/* Called once, on any thread, when the library has no more use for something. */
typedef void (*tk_release)(void *context);

/* A tensor over the caller's memory, which must not change during a call that reads it. The memory
 * must last until release is called, which happens after a failure too. release may be NULL.
 * Elements that are not aligned to their size are copied, as are bools other than 0 and 1. */
tk_error *tk_tensor_borrow(const tk_tensor_data *data, tk_release release, void *context, tk_tensor **out);
/* A tensor with a copy of the elements. */
tk_error *tk_tensor_copy(const tk_tensor_data *data, tk_tensor **out);
/* Another handle to the same elements. */
tk_error *tk_tensor_share(const tk_tensor *tensor, tk_tensor **out);
tk_error *tk_tensor_get(const tk_tensor *tensor, tk_tensor_data *out);
void tk_tensor_free(tk_tensor *tensor);

/* DLPack 1.x, as dlpack.h defines it. */
struct DLManagedTensorVersioned;

/* Consumes a tensor on the CPU, even on failure. It is copied only if it is not dense and row-major. */
tk_error *tk_tensor_from_dlpack(struct DLManagedTensorVersioned *managed, tk_tensor **out);
/* Shares the elements, marked as read-only, until the result's deleter is called. The data of a
 * tensor with no elements is NULL. */
tk_error *tk_tensor_to_dlpack(const tk_tensor *tensor, struct DLManagedTensorVersioned **out);

/* 0 for NULL. */
size_t tk_tensor_list_count(const tk_tensor_list *list);
/* The tensor belongs to the list; tk_tensor_share keeps it for longer. */
tk_error *tk_tensor_list_get(const tk_tensor_list *list, size_t index, const tk_tensor **out);
void tk_tensor_list_free(tk_tensor_list *list);

/* ---- Graphs ---- */

/* The size of an axis. To make a fixed one, set value and leave the rest NULL. */
typedef struct tk_size {
  int64_t value;        /* -1 if it is symbolic */
  const char *name;     /* a symbolic size's name or expression */
  const void *symbolic; /* the library's own: copy it along with the rest */
} tk_size;

typedef struct tk_type {
  int32_t dtype; /* a tk_dtype */
  size_t rank;
  const tk_size *shape;
} tk_type;

/* An input or an output. */
typedef struct tk_port {
  const char *name;
  tk_type type;
} tk_port;

typedef struct tk_metadata {
  const char *key;
  const char *value;
} tk_metadata;

/* A value that the graph keeps from one call to the next. */
typedef struct tk_variable {
  const char *name;
  const tk_tensor *value;
} tk_variable;

/* A model that is not compiled yet. */
typedef struct tk_graph tk_graph;

/* From an ONNX file or a saved graph. It has a private copy, so the files may change afterwards. */
tk_error *tk_graph_load(const char *path, tk_graph **out);
/* The same with no copy: the files are mapped. None may be written or cut while the graph, or
 * anything made from it, lives. */
tk_error *tk_graph_mmap(const char *path, tk_graph **out);
/* The same from memory, which is copied. */
tk_error *tk_graph_load_bytes(const void *bytes, size_t length, tk_graph **out);
/* Replaces the file in one step, or leaves it as it was. */
tk_error *tk_graph_save(const tk_graph *graph, const char *path);
/* Each gives an array and its length. */
tk_error *tk_graph_inputs(const tk_graph *graph, const tk_port **out, size_t *count);
tk_error *tk_graph_outputs(const tk_graph *graph, const tk_port **out, size_t *count);
tk_error *tk_graph_metadata(const tk_graph *graph, const tk_metadata **out, size_t *count);
tk_error *tk_graph_state(const tk_graph *graph, const tk_variable **out, size_t *count);
/* A new graph, in which the output feeds the input on the next call, starting from initial. */
tk_error *tk_graph_tie_state(const tk_graph *graph, const char *input, const char *output,
                             const tk_tensor *initial, tk_graph **out);
void tk_graph_free(tk_graph *graph);

/* ---- Compiled functions ---- */

typedef struct tk_options tk_options;

tk_error *tk_options_new(tk_options **out);
/* Keys and their values:
 *   backend           cranelift (the default), cranelift-128, llvm, tiered
 *   threads           the most that work on one call; the default is one for each fast core
 *   dim.NAME          specialises the code to this value of a named size
 *   strict            true or false: round after each operation
 *   flush_denormals   true or false
 *   max_isa           such as avx2
 *   max_arena_bytes   refuses a call that needs more for its temporaries
 *   keep_arena_bytes  the most that is kept between calls
 *   cache             a folder in which LLVM's code is kept for later processes */
tk_error *tk_options_set(tk_options *options, const char *key, const char *value);
void tk_options_free(tk_options *options);

typedef struct tk_compiled_function tk_compiled_function;

enum tk_state { TK_STATE_NULL = -1, TK_STATE_PENDING, TK_STATE_COMPILED, TK_STATE_EAGER, TK_STATE_TAKEN };

/* The caller's memory for an output, of exactly its type and length. */
typedef struct tk_buffer {
  int32_t dtype; /* a tk_dtype */
  void *data;
  size_t bytes;
} tk_buffer;

/* Consumes the graph, even on failure. The function starts in TK_STATE_COMPILED. Inputs that do
 * not fit the graph are refused: it never compiles again, and never falls back. */
tk_error *tk_compiled_function_from_graph(tk_graph *graph, tk_compiled_function **out);
/* The same, with options, which may be NULL. */
tk_error *tk_compiled_function_from_graph_with(tk_graph *graph, const tk_options *options,
                                               tk_compiled_function **out);
/* Gives the function's own outputs. Its state is updated, and is seen through take_graph. */
tk_error *tk_compiled_function_call(const tk_compiled_function *function, tk_tensor *const *inputs,
                                    size_t input_count, tk_tensor_list **out);
/* The same, into buffers that overlap no input and no other buffer. */
tk_error *tk_compiled_function_call_into(const tk_compiled_function *function,
                                         tk_tensor *const *inputs, size_t input_count,
                                         const tk_buffer *outputs, size_t output_count);
/* Moves the graph out, with its present state. The function is then in TK_STATE_TAKEN, and refuses calls. */
tk_error *tk_compiled_function_take_graph(tk_compiled_function *function, tk_graph **out);
/* A tk_state. */
int32_t tk_compiled_function_state(const tk_compiled_function *function);
/* -1 for NULL. */
int64_t tk_compiled_function_recapture_count(const tk_compiled_function *function);
void tk_compiled_function_free(tk_compiled_function *function);

/* ---- EnvFuncs ---- */

enum tk_kind { TK_NONE, TK_BOOLEAN, TK_INTEGER, TK_NUMBER, TK_TEXT, TK_TENSOR, TK_TYPE, TK_LIST, TK_MAP };

/* An argument or a result. It owns nothing, and only the fields of its kind are read. */
typedef struct tk_any {
  int32_t kind;               /* a tk_kind */
  int64_t integer;            /* TK_BOOLEAN, TK_INTEGER */
  double number;              /* TK_NUMBER */
  const char *text;           /* TK_TEXT */
  const tk_tensor *tensor;    /* TK_TENSOR */
  tk_type type;               /* TK_TYPE */
  size_t count;               /* TK_LIST, TK_MAP */
  const struct tk_any *items; /* TK_LIST, TK_MAP */
  const char *const *keys;    /* TK_MAP */
} tk_any;

/* A tk_any together with all that it points to. */
typedef struct tk_value tk_value;

/* Copies any, and shares its tensors. */
tk_error *tk_value_new(const tk_any *any, tk_value **out);
tk_error *tk_value_get(const tk_value *value, const tk_any **out);
void tk_value_free(tk_value *value);

/* May be called from several threads at once, and must not throw or longjmp. It hands its result
 * or its error to the library; a result left NULL is TK_NONE. */
typedef tk_error *(*tk_callback)(void *context, const tk_any *args, size_t count, tk_value **result);

enum tk_env_func_flags {
  TK_PURE = 1,    /* a graph may merge its calls, or drop one whose results are unused */
  TK_OVERRIDE = 2 /* it may take an earlier function's name; earlier handles keep that one */
};

/* An ONNX node of an unknown domain calls the EnvFunc "domain.OpType" with its input tensors and
 * then a map of its attributes. The result is a tensor, or a list of them. */
typedef struct tk_env_func_definition {
  size_t size; /* sizeof(tk_env_func_definition) */
  const char *name;
  tk_callback function;
  /* Gets the same arguments with a TK_TYPE for each tensor, and gives a TK_TYPE or a list of them.
   * It may be NULL if no graph calls the function, or if the ONNX file declares those types. */
  tk_callback results;
  void *context;
  tk_release release; /* may be NULL; it is called after a failure too */
  uint64_t flags;     /* of tk_env_func_flags */
} tk_env_func_definition;

typedef struct tk_env_func tk_env_func;

tk_error *tk_env_func_register(const tk_env_func_definition *definition);
tk_error *tk_env_func_get(const char *name, tk_env_func **out);
tk_error *tk_env_func_call(const tk_env_func *function, const tk_any *args, size_t count, tk_value **out);
void tk_env_func_free(tk_env_func *function);

/* ---- Language models, which a build without the default feature `language` lacks ---- */

typedef struct tk_language_model tk_language_model;

typedef struct tk_message {
  const char *role; /* such as "system", "user" or "assistant" */
  const char *content;
} tk_message;

/* Opens and compiles a Hugging Face folder or a GGUF file. context is the most tokens of a prompt and
 * its answer, or 0 for the default. options may be NULL. */
tk_error *tk_language_model_open(const char *path, size_t context, const tk_options *options,
                                 tk_language_model **out);
/* Each gives tokens as a vector of TK_U32: of a whole text, or of messages in the chat template. */
tk_error *tk_language_model_encode(const tk_language_model *model, const char *text, tk_tensor **out);
tk_error *tk_language_model_encode_chat(const tk_language_model *model, const tk_message *messages,
                                        size_t count, tk_tensor **out);
void tk_language_model_free(tk_language_model *model);

typedef struct tk_sampling tk_sampling;

/* The model's own settings, until they are set. */
tk_error *tk_sampling_new(tk_sampling **out);
/* Keys that take a number: temperature, top_k, top_p, min_p, seed, max_tokens, repetition_penalty,
 * presence_penalty, frequency_penalty, logit_bias.ID and stop_token. Keys that take text: stop_text
 * and json_schema. Each stop_token and stop_text is added to the earlier ones. */
tk_error *tk_sampling_set(tk_sampling *sampling, const char *key, const char *value);
void tk_sampling_free(tk_sampling *sampling);

/* One context. It shares its model's weights, and may outlive the model's handle. */
typedef struct tk_conversation tk_conversation;

/* Gets each token, and the text that it adds, which also ends with a zero byte and lasts for the
 * call. It returns 0 to go on. It must not throw, longjmp, or use the conversation. */
typedef int32_t (*tk_token_callback)(void *context, uint32_t id, const char *text, size_t length);

enum tk_end {
  TK_END_CALLBACK, TK_END_STOP_TOKEN, TK_END_MAX_TOKENS, TK_END_CONTEXT_FULL, TK_END_STOP_TEXT,
  TK_END_JSON_COMPLETE
};

tk_error *tk_conversation_new(const tk_language_model *model, tk_conversation **out);
tk_error *tk_conversation_fork(const tk_conversation *conversation, tk_conversation **out);
/* Makes the prompt the context, reusing the start that the two share, and generates what follows.
 * Gives the tk_end. sampling and out may be NULL. */
tk_error *tk_conversation_generate(tk_conversation *conversation, const uint32_t *prompt, size_t count,
                                   const tk_sampling *sampling, tk_token_callback callback,
                                   void *context, int32_t *out);
/* Appends tokens to the context. */
tk_error *tk_conversation_feed(tk_conversation *conversation, const uint32_t *tokens, size_t count);
/* The logits that follow the last token. They last until the conversation changes. */
tk_error *tk_conversation_logits(const tk_conversation *conversation, const float **out, size_t *count);
/* Keeps the first length tokens. */
tk_error *tk_conversation_rewind(tk_conversation *conversation, size_t length);
void tk_conversation_free(tk_conversation *conversation);

#ifdef __cplusplus
}
#endif

#endif
