/* Calls three models that are linked into one program, with and without a host. */

#define _POSIX_C_SOURCE 200112L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <malloc.h>
#endif

#include "dense.h"
#include "hosted.h"
#include "other.h"

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

#ifdef _WIN32
#define posix_memalign(memory, alignment, bytes) (!(*(memory) = _aligned_malloc(bytes, alignment)))
#define free _aligned_free
#endif

enum { WORKERS = 3 };

/* With room past the end, since qemu faults on the masked-off lanes of an AVX2 load. */
static char *aligned(size_t bytes) {
  void *memory;
  CHECK(posix_memalign(&memory, 64, bytes + 64) == 0);
  return memset(memory, 0xff, bytes);
}

static char *read_file(const char *path, size_t *bytes) {
  FILE *file = fopen(path, "rb");
  char *contents;
  CHECK(file && fseek(file, 0, SEEK_END) == 0);
  *bytes = (size_t)ftell(file);
  rewind(file);
  contents = aligned(*bytes);
  CHECK(fread(contents, 1, *bytes, file) == *bytes && fclose(file) == 0);
  return contents;
}

typedef struct { tk_task task; void *job; int64_t worker, count; } share;

static void *work(void *argument) {
  share *s = argument;
  s->task(s->job, s->worker, s->count * s->worker / WORKERS, s->count * (s->worker + 1) / WORKERS);
  return NULL;
}

static void parallel_for(void *context, tk_task task, void *job, int64_t count) {
  pthread_t threads[WORKERS];
  share shares[WORKERS];
  ++*(int *)context;
  for (int k = 0; k < WORKERS; k++) {
    shares[k] = (share){task, job, k, count};
    CHECK(pthread_create(&threads[k], NULL, work, &shares[k]) == 0);
  }
  for (int k = 0; k < WORKERS; k++) pthread_join(threads[k], NULL);
}

static void test_dense(void) {
  size_t bytes, other_bytes, unused;
  int64_t dims[DENSE_DIM_COUNT] = {70}, negative[] = {-1}, huge[] = {INT64_MAX}, shape[2];
  char *wanted = read_file("wanted", &unused), *other = read_file("other.params", &other_bytes);
  char *params = read_file("dense.params", &bytes);
  int64_t *ids = (int64_t *)read_file("ids", &unused);
  const void *inputs[DENSE_INPUT_COUNT] = {read_file("x", &unused), ids};
  size_t first = dense_output_bytes(0, dims), all = first + dense_output_bytes(1, dims);
  char *got = aligned(all);
  char *arena = aligned(dense_arena_bytes(dims) + (WORKERS - 1) * dense_worker_bytes(dims));
  void *outputs[DENSE_OUTPUT_COUNT] = {got, got + first};
  int jobs = 0;
  tk_host host = {.size = sizeof host, .context = &jobs, .workers = WORKERS, .parallel_for = parallel_for};
  int32_t status;

  CHECK(bytes == DENSE_PARAMS_BYTES && dense_output_bytes(2, dims) == 0);
  CHECK(dense_output_shape(1, dims, shape) == 2 && shape[0] == 70 && shape[1] == 4);
  CHECK(dense_run(inputs, outputs, dims, params, bytes, arena, NULL) == 0 && !memcmp(got, wanted, all));
  memset(got, 0, all);
  CHECK(dense_run(inputs, outputs, dims, params, bytes, arena, &host) == 0 && !memcmp(got, wanted, all));
  CHECK(jobs > 0);
  /* A host from a release whose struct ended sooner. */
  jobs = 0, host.size = offsetof(tk_host, parallel_for);
  CHECK(dense_run(inputs, outputs, dims, params, bytes, arena, &host) == 0 && jobs == 0);

  CHECK(dense_run(NULL, outputs, dims, params, bytes, arena, NULL) == TK_ERROR_NULL);
  CHECK(dense_run(inputs, outputs, dims, NULL, bytes, arena, NULL) == TK_ERROR_NULL);
  CHECK(dense_run(inputs, outputs, dims, params + 8, bytes, arena, NULL) == TK_ERROR_PARAMS_ALIGNMENT);
  CHECK(dense_run(inputs, outputs, dims, params, bytes - 1, arena, NULL) == TK_ERROR_PARAMS_SHORT);
  CHECK(dense_run(inputs, outputs, dims, params, 0, arena, NULL) == TK_ERROR_PARAMS_SHORT);
  CHECK(dense_run(inputs, outputs, dims, wanted, bytes, arena, NULL) == TK_ERROR_PARAMS_MAGIC);
  CHECK(dense_run(inputs, outputs, dims, other, other_bytes, arena, NULL) == TK_ERROR_PARAMS_PROGRAM);
  other[8]++;
  CHECK(dense_run(inputs, outputs, dims, other, other_bytes, arena, NULL) == TK_ERROR_PARAMS_VERSION);
  CHECK(dense_run(inputs, outputs, negative, params, bytes, arena, NULL) == TK_ERROR_DIMS);
  CHECK(dense_run(inputs, outputs, huge, params, bytes, arena, NULL) != 0);
  CHECK(dense_arena_bytes(negative) == SIZE_MAX && dense_output_bytes(0, huge) == SIZE_MAX);
  CHECK(dense_check_params(params, bytes) == 0 && hosted_check_params(NULL, 0) == 0);
  CHECK(dense_check_params(params, bytes - 1) == TK_ERROR_PARAMS_SHORT);
  params[bytes / 2] ^= 1;
  CHECK(dense_check_params(params, bytes) == TK_ERROR_PARAMS_DAMAGED);
  params[bytes / 2] ^= 1;
  ids[3] = 10;
  status = dense_run(inputs, outputs, dims, params, bytes, arena, NULL);
  CHECK(status > 0 && strstr(dense_error(status), "Gather \"lookup\""));
  CHECK(!strcmp(dense_error(0), "success") && strstr(dense_error(TK_ERROR_PARAMS_SHORT), "cut short"));
  CHECK(!strcmp(dense_error(INT32_MIN), "unknown status") && !strcmp(dense_error(99999), "unknown status"));
}

typedef struct { float *kept; int64_t count; int temporaries; } memory;

static int32_t twice(void *context, const tk_call *call) {
  (void)context;
  CHECK(!strcmp(call->name, "twice") && call->attribute_bytes == 1 && call->attributes[0] == 7);
  CHECK(call->input_count == 1 && call->inputs->dtype == TK_F32 && call->inputs->rank == 1);
  for (int k = 0; k < call->outputs->shape[0]; k++)
    ((float *)call->outputs->data)[k] = 2 * ((float *)call->inputs->data)[k];
  return 0;
}

static void *allocate(void *context, size_t bytes, int64_t output, const int64_t *shape, size_t rank) {
  memory *m = context;
  if (output < 0) return m->temporaries++, aligned(bytes);
  CHECK(output == 0 && rank == 1);
  m->count = shape[0];
  return m->kept = (float *)aligned(bytes);
}

static void release(void *context, void *temporary) {
  ((memory *)context)->temporaries--;
  free(temporary);
}

static void test_hosted(void) {
  float x[] = {1, -2, 3, -4}, total[] = {1, 1, 1, 1};
  const void *inputs[] = {x, total};
  void *outputs[] = {NULL, total};
  char *arena = aligned(hosted_arena_bytes(NULL));
  memory m = {0};
  tk_host host = {.size = sizeof host, .context = &m};
  int64_t shape[1];

  CHECK(hosted_output_shape(0, NULL, shape) == 1 && shape[0] == -1);
  CHECK(strstr(hosted_error(hosted_run(inputs, outputs, NULL, NULL, 0, arena, &host)), "EnvFunc"));
  host.call = twice;
  CHECK(strstr(hosted_error(hosted_run(inputs, outputs, NULL, NULL, 0, arena, &host)), "allocator"));
  host.allocate = allocate, host.release = release;
  CHECK(hosted_run(inputs, outputs, NULL, NULL, 0, arena + 4, &host) == TK_ERROR_ARENA_ALIGNMENT);
  CHECK(hosted_run(inputs, outputs, NULL, NULL, 0, arena, &host) == 0);
  CHECK(m.count == 2 && m.kept[0] == 2 && m.kept[1] == 6 && m.temporaries == 0);
  /* The calls that failed left the state as it was. */
  CHECK(total[0] == 3 && total[3] == -7);
}

int main(void) {
  CHECK(dense_supported() && hosted_supported() && other_supported());
  test_dense();
  test_hosted();
  puts("passed");
  return 0;
}
