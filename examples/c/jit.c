/* Compiles a model when the program starts, and calls it.
 *
 *   cc jit.c $(pkg-config --cflags --libs tensorkiln) -o jit
 *   ./jit xor.graph
 */

#include <stdio.h>
#include <stdlib.h>
#include <tensorkiln.h>

static void check(tk_error *error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", tk_error_message(error));
  tk_error_free(error);
  exit(1);
}

static void describe(const tk_port *port) {
  printf("%s: [", port->name);
  for (size_t axis = 0; axis < port->type.rank; axis++) {
    const tk_size *size = &port->type.shape[axis];
    if (axis) printf(", ");
    if (size->name) printf("%s", size->name);
    else printf("%lld", (long long)size->value);
  }
  puts("]");
}

int main(int argc, char **argv) {
  const float points[4][2] = {{0, 0}, {0, 1}, {1, 0}, {1, 1}};
  const int64_t shape[] = {4, 2};
  const tk_tensor_data data = {TK_F32, 2, shape, points, sizeof points};
  float answers[4];
  const tk_buffer buffer = {TK_F32, answers, sizeof answers};
  tk_graph *graph;
  tk_compiled_function *function;
  tk_tensor *input;
  const tk_port *inputs;
  size_t count;

  if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
  check(tk_graph_load(argv[1], &graph));
  check(tk_graph_inputs(graph, &inputs, &count));
  for (size_t k = 0; k < count; k++) describe(&inputs[k]);

  /* This consumes the graph. The code serves every batch size. */
  check(tk_compiled_function_from_graph(graph, &function));
  check(tk_tensor_borrow(&data, NULL, NULL, &input));
  check(tk_compiled_function_call_into(function, &input, 1, &buffer, 1));
  for (int k = 0; k < 4; k++) printf("%g xor %g = %g\n", points[k][0], points[k][1], answers[k]);

  tk_tensor_free(input);
  tk_compiled_function_free(function);
  return 0;
}
