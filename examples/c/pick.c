/* Links two builds of one model, and picks the best that this processor can run.
 *
 *   tensorkiln build xor.graph --out . --name xor_wide --cpu haswell --embed
 *   tensorkiln build xor.graph --out . --name xor_plain --cpu x86-64 --embed
 *   cc -I. pick.c xor_wide.o xor_plain.o -lm -o pick
 */

#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>

#include "xor_plain.h"
#include "xor_wide.h"

typedef struct {
  const char *name;
  int (*supported)(void);
  size_t (*arena_bytes)(const int64_t *);
  int32_t (*run)(const void *const *, void *const *, const int64_t *, const void *, size_t, void *,
                 const tk_host *);
  const char *(*error)(int32_t);
} build;

#define BUILD(name) {#name, name##_supported, name##_arena_bytes, name##_run, name##_error}

/* The last runs on every processor. */
static const build builds[] = {BUILD(xor_wide), BUILD(xor_plain)};

int main(void) {
  const float points[4][2] = {{0, 0}, {0, 1}, {1, 0}, {1, 1}};
  float answers[4];
  const void *inputs[] = {points};
  void *outputs[] = {answers}, *arena;
  const int64_t dims[] = {4}; /* batch */
  const build *model = builds;
  int32_t status;

  while (!model->supported()) model++;
  printf("running %s\n", model->name);

  if (posix_memalign(&arena, 64, model->arena_bytes(dims))) return 1;
  /* NULL for params means those inside the object, and NULL for the host means this thread. */
  status = model->run(inputs, outputs, dims, NULL, 0, arena, NULL);
  free(arena);
  if (status) return fprintf(stderr, "error: %s\n", model->error(status)), 1;

  for (int k = 0; k < 4; k++) printf("%g xor %g = %g\n", points[k][0], points[k][1], answers[k]);
  return 0;
}
