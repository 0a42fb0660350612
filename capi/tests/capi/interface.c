/* Calls every function of the library but those for language models, rightly and wrongly. */

#include "expect.h"

static int32_t kind(tk_error *error) {
  int32_t found = tk_error_get_kind(error);
  tk_error_free(error);
  return found;
}

/* DLPack's layout, with its nested structs written flat. */
struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void *manager;
  void (*deleter)(struct DLManagedTensorVersioned *);
  uint64_t flags;
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

static void count(void *context) { ++*(int *)context; }
static void count_deletion(struct DLManagedTensorVersioned *managed) { count(managed->manager); }

static const float *floats(const tk_tensor *tensor) {
  tk_tensor_data data;
  OK(tk_tensor_get(tensor, &data));
  CHECK(data.dtype == TK_F32);
  return data.data;
}

static tk_tensor *vector(const float *values, int64_t length) {
  tk_tensor *tensor;
  OK(tk_tensor_copy(&(tk_tensor_data){TK_F32, 1, &length, values, 4 * (size_t)length}, &tensor));
  return tensor;
}

static void test_tensors(void) {
  float values[] = {1, 2, 3, 4, 5, 6};
  int64_t shape[] = {2, 3}, negative[] = {-1}, flipped[] = {3, 2}, strides[] = {1, 3};
  tk_tensor_data data = {TK_F32, 2, shape, values, sizeof values};
  tk_tensor *tensor, *other;
  struct DLManagedTensorVersioned *exported, lent;
  int released = 0;

  OK(tk_tensor_borrow(&data, count, &released, &tensor));
  OK(tk_tensor_share(tensor, &other));
  OK(tk_tensor_to_dlpack(other, &exported));
  tk_tensor_free(tensor), tk_tensor_free(other);
  CHECK(exported->major == 1 && exported->data == values && exported->code == 2 && exported->bits == 32);
  CHECK(exported->rank == 2 && exported->shape[1] == 3 && exported->strides[0] == 3 && exported->flags == 1);
  lent = *exported;
  OK(tk_tensor_from_dlpack(exported, &tensor));
  CHECK(floats(tensor) == values && released == 0);
  tk_tensor_free(tensor);
  CHECK(released == 1);

  lent.manager = &released, lent.deleter = count_deletion, lent.shape = flipped, lent.strides = strides;
  OK(tk_tensor_from_dlpack(&lent, &tensor));
  CHECK(!memcmp(floats(tensor), (float[]){1, 4, 2, 5, 3, 6}, sizeof values) && released == 2);
  tk_tensor_free(tensor);
  lent.lanes = 4;
  FAILS(tk_tensor_from_dlpack(&lent, &tensor), "no element type");
  lent.device_type = 2;
  FAILS(tk_tensor_from_dlpack(&lent, &tensor), "not the CPU");
  lent.major = 2;
  FAILS(tk_tensor_from_dlpack(&lent, &tensor), "DLPack 2.0");
  CHECK(released == 5 && tensor == NULL);

  OK(tk_tensor_copy(&(tk_tensor_data){TK_F32, 1, (int64_t[]){0}, NULL, 0}, &tensor));
  OK(tk_tensor_to_dlpack(tensor, &exported));
  CHECK(exported->data == NULL && exported->shape[0] == 0);
  tk_tensor_free(tensor);
  OK(tk_tensor_from_dlpack(exported, &tensor));
  tk_tensor_free(tensor);
  FAILS(tk_tensor_borrow(&data, count, &released, NULL), "out is NULL");
  FAILS(tk_tensor_borrow(&(tk_tensor_data){TK_F32, 2, shape, values, 20}, count, &released, &tensor), "24 bytes");
  CHECK(released == 7);
  FAILS(tk_tensor_copy(&(tk_tensor_data){99, 2, shape, values, 24}, &tensor), "not a tk_dtype");
  FAILS(tk_tensor_copy(&(tk_tensor_data){TK_F32, 1, negative, values, 24}, &tensor), "cannot be -1");
  FAILS(tk_tensor_copy(&(tk_tensor_data){TK_F32, 2, shape, NULL, 24}, &tensor), "data is NULL");
}

static tk_error *scale(void *context, const tk_any *args, size_t length, tk_value **result) {
  tk_tensor_data x;
  float scaled[2];
  tk_tensor *y;
  tk_error *error;
  (void)context;
  CHECK(length == 2 && args[1].kind == TK_MAP && !strcmp(args[1].keys[0], "factor"));
  OK(tk_tensor_get(args[0].tensor, &x));
  if (floats(args[0].tensor)[0] < 0) return tk_error_new("no negatives, please");
  for (int k = 0; k < x.shape[0]; k++) scaled[k] = floats(args[0].tensor)[k] * args[1].items[0].integer;
  y = vector(scaled, x.shape[0]);
  error = tk_value_new(&(tk_any){.kind = TK_TENSOR, .tensor = y}, result);
  tk_tensor_free(y);
  return error;
}

static tk_error *same_type(void *context, const tk_any *args, size_t length, tk_value **result) {
  (void)context;
  CHECK(length == 2 && args->kind == TK_TYPE && !strcmp(args->type.shape[0].name, "n"));
  return tk_value_new(args, result);
}

static tk_error *echo(void *context, const tk_any *args, size_t length, tk_value **result) {
  (void)context;
  return tk_value_new(&(tk_any){.kind = TK_LIST, .count = length, .items = args}, result);
}

static void test_env_funcs(void) {
  static int released;
  tk_env_func_definition definition = {sizeof definition, "test.echo", echo, NULL, &released, count, 0};
  tk_any args[] = {{.kind = TK_TEXT, .text = "caf\xc3\xa9"}, {.kind = TK_NUMBER, .number = 2.5}};
  tk_any endless = {.kind = TK_LIST, .count = 1, .items = &endless};
  tk_env_func *function, *missing;
  tk_value *value;
  const tk_any *result;

  OK(tk_env_func_register(&definition));
  FAILS(tk_env_func_register(&definition), "registered already");
  OK(tk_env_func_get("test.echo", &function));
  FAILS(tk_env_func_get("test.ecoh", &missing), "test.echo");
  definition.function = scale, definition.flags = TK_OVERRIDE;
  OK(tk_env_func_register(&definition));
  OK(tk_env_func_call(function, args, 2, &value));
  OK(tk_value_get(value, &result));
  CHECK(result->count == 2 && !strcmp(result->items[0].text, args[0].text) && result->items[1].number == 2.5);
  tk_value_free(value);
  FAILS(tk_env_func_call(function, &endless, 1, &value), "nested");
  FAILS(tk_value_new(&(tk_any){.kind = 77}, &value), "not a tk_kind");
  FAILS(tk_value_new(&(tk_any){.kind = TK_TEXT, .text = "\xff"}, &value), "not UTF-8");
  CHECK(released == 1);
  tk_env_func_free(function);
  CHECK(released == 2);
  definition.size = 0;
  FAILS(tk_env_func_register(&definition), "size");
}

static void test_a_model(void) {
  tk_env_func_definition definition = {sizeof definition, "test.Scale", scale, same_type, NULL, NULL, TK_PURE};
  tk_tensor *x = vector((float[]){1, 2}, 2), *zeros = vector((float[]){0, 0}, 2);
  tk_tensor *negative = vector((float[]){-1, 2}, 2), *longer = vector((float[]){1, 2, 3}, 3);
  tk_graph *graph, *tied;
  tk_options *options;
  tk_compiled_function *function;
  tk_tensor_list *outputs;
  const tk_port *ports;
  const tk_metadata *metadata;
  const tk_variable *state;
  const tk_tensor *y;
  float buffer[2];
  size_t length;

  FAILS(tk_graph_load("model.onnx", &graph), "Scale");
  FAILS(tk_graph_load("absent.onnx", &graph), "absent.onnx");
  CHECK(kind(tk_graph_load("absent.onnx", &graph)) == TK_ERROR_KIND_NOT_FOUND);
  CHECK(kind(tk_graph_load("model.onnx", &graph)) == TK_ERROR_KIND_UNSUPPORTED);
  CHECK(kind(NULL) == TK_ERROR_KIND_NONE && kind(tk_graph_load(NULL, &graph)) == TK_ERROR_KIND_INVALID);
  FAILS(tk_graph_load_bytes("no model", 8, &graph), "");
  OK(tk_env_func_register(&definition));
  OK(tk_graph_load("model.onnx", &graph));
  OK(tk_graph_inputs(graph, &ports, &length));
  CHECK(length == 2 && !strcmp(ports[1].name, "total") && ports[1].type.dtype == TK_F32);
  CHECK(ports[0].type.rank == 1 && ports[0].type.shape->value == -1);
  OK(tk_graph_metadata(graph, &metadata, &length));
  while (length && strcmp(metadata[length - 1].key, "author")) length--;
  CHECK(length && !strcmp(metadata[length - 1].value, "nobody"));
  OK(tk_graph_tie_state(graph, "total", "next", zeros, &tied));
  OK(tk_graph_outputs(tied, &ports, &length));
  CHECK(length == 1 && ports->type.shape->value == 2);

  OK(tk_options_new(&options));
  OK(tk_options_set(options, "threads", "1"));
  FAILS(tk_options_set(options, "threads", "many"), "whole number");
  FAILS(tk_options_set(options, "colour", "red"), "no option");
  OK(tk_compiled_function_from_graph_with(tied, options, &function));
  OK(tk_options_set(options, "dim.m", "2"));
  { /* The graph is consumed although this fails. */
    tk_compiled_function *none;
    FAILS(tk_compiled_function_from_graph_with(graph, options, &none), "\"m\"");
  }
  tk_options_free(options);

  OK(tk_compiled_function_call(function, &x, 1, &outputs));
  OK(tk_tensor_list_get(outputs, 0, &y));
  CHECK(tk_tensor_list_count(outputs) == 1 && floats(y)[1] == 6);
  FAILS(tk_tensor_list_get(outputs, 1, &y), "none at 1");
  tk_tensor_list_free(outputs);
  OK(tk_compiled_function_call_into(function, &x, 1, &(tk_buffer){TK_F32, buffer, 8}, 1));
  CHECK(buffer[0] == 3);
  FAILS(tk_compiled_function_call_into(function, &x, 1, &(tk_buffer){TK_F32, (void *)floats(x), 8}, 1), "overlaps");
  FAILS(tk_compiled_function_call_into(function, &x, 1, &(tk_buffer){TK_F32, buffer, 4}, 1), "buffer has 4");
  FAILS(tk_compiled_function_call(function, &negative, 1, &outputs), "no negatives, please");
  CHECK(kind(tk_compiled_function_call(function, &negative, 1, &outputs)) == TK_ERROR_KIND_ENV_FUNC);
  CHECK(kind(tk_compiled_function_call(function, &longer, 1, &outputs)) == TK_ERROR_KIND_ARGUMENT_MISMATCH);
  FAILS(tk_compiled_function_call(function, &longer, 1, &outputs), "[3]");
  FAILS(tk_compiled_function_call(function, (tk_tensor *[]){NULL}, 1, &outputs), "an input is NULL");
  CHECK(tk_compiled_function_state(function) == TK_STATE_COMPILED && tk_compiled_function_recapture_count(function) == 0);

  OK(tk_compiled_function_take_graph(function, &graph));
  CHECK(tk_compiled_function_state(function) == TK_STATE_TAKEN);
  FAILS(tk_compiled_function_call(function, &x, 1, &outputs), "taken");
  tk_compiled_function_free(function);
  OK(tk_graph_save(graph, "saved.graph"));
  tk_graph_free(graph);
  OK(tk_graph_mmap("saved.graph", &graph));
  OK(tk_graph_state(graph, &state, &length));
  CHECK(length == 1 && !strcmp(state->name, "total") && floats(state->value)[1] == 12);
  OK(tk_compiled_function_from_graph(graph, &function));
  tk_compiled_function_free(function);
  tk_tensor_free(x), tk_tensor_free(zeros), tk_tensor_free(negative), tk_tensor_free(longer);
}

static void test_null(void) {
  tk_compiled_function *function;
  tk_tensor_list *list;
  tk_tensor *tensor;
  tk_graph *graph;
  tk_value *value;
  const tk_port *ports;
  size_t length;

  FAILS(tk_graph_load(NULL, &graph), "path is NULL");
  FAILS(tk_graph_save(NULL, "x"), "graph is NULL");
  FAILS(tk_graph_inputs(NULL, &ports, &length), "graph is NULL");
  FAILS(tk_compiled_function_from_graph(NULL, &function), "graph is NULL");
  FAILS(tk_compiled_function_call(NULL, NULL, 0, &list), "function is NULL");
  FAILS(tk_compiled_function_take_graph(NULL, &graph), "function is NULL");
  FAILS(tk_tensor_from_dlpack(NULL, &tensor), "managed is NULL");
  FAILS(tk_tensor_get(NULL, NULL), "is NULL");
  FAILS(tk_options_set(NULL, "threads", "1"), "options is NULL");
  FAILS(tk_env_func_register(NULL), "definition is NULL");
  FAILS(tk_env_func_call(NULL, NULL, 0, &value), "function is NULL");
  CHECK(!graph && !function && !list && !tensor && !value);
  CHECK(tk_compiled_function_state(NULL) == TK_STATE_NULL && tk_compiled_function_recapture_count(NULL) == -1);
  tk_graph_free(NULL), tk_compiled_function_free(NULL), tk_tensor_free(NULL), tk_tensor_list_free(NULL);
  tk_options_free(NULL), tk_value_free(NULL), tk_env_func_free(NULL), tk_error_free(NULL);
}

int main(void) {
  CHECK(strchr(tk_version(), '.'));
  test_tensors();
  test_env_funcs();
  test_a_model();
  test_null();
  puts("passed");
  return 0;
}
