/* @name@: a model compiled by tensorkiln for @target@ with @isa@.
 *
 * Tensors are dense and row-major, and need only the alignment of their elements.
@summary@ */

#ifndef TK_MODEL_@name@_H
#define TK_MODEL_@name@_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TK_DTYPE_DEFINED
#define TK_DTYPE_DEFINED
/* The types of elements. A bool is one byte. */
enum tk_dtype {
  TK_BOOL, TK_I8, TK_I16, TK_I32, TK_I64, TK_U8, TK_U16, TK_U32, TK_U64,
  TK_F16, TK_BF16, TK_F32, TK_F64
};
#endif

/* Why a call did not start. A positive status is a fault of the model itself. */
@refusals@

#ifndef TK_HOST_DEFINED
#define TK_HOST_DEFINED

/* A tensor that an EnvFunc reads or fills. */
typedef struct tk_view {
  void *data;
  int64_t dtype; /* a tk_dtype */
  size_t rank;
  const int64_t *shape;
} tk_view;

/* One call of an EnvFunc, which reads the inputs and fills the outputs. */
typedef struct tk_call {
  const char *name;
  size_t index; /* in the model's list of EnvFuncs */
  const uint8_t *attributes;
  size_t attribute_bytes;
  const tk_view *inputs;
  size_t input_count;
  const tk_view *outputs;
  size_t output_count;
} tk_call;

/* Runs begin..end of a job. Tasks that run at the same time need different workers. */
typedef void (*tk_task)(void *job, int64_t worker, int64_t begin, int64_t end);

/* The threads, memory and callbacks that a call may use. Start from zeros and set size: all
 * else is optional. Every callback is made on the calling thread. */
typedef struct tk_host {
  size_t size;     /* sizeof(tk_host) */
  void *context;   /* passed to each callback */
  int64_t workers; /* how many parallel_for names, from 0, the calling thread included */
  /* Runs task over ranges that cover 0..count, and returns when all are done. */
  void (*parallel_for)(void *context, tk_task task, void *job, int64_t count);
  /* Runs an EnvFunc, and returns 0 on success. */
  int32_t (*call)(void *context, const tk_call *call);
  /* The call fails soon after this becomes other than 0. */
  const volatile int32_t *cancel;
  /* Gives memory aligned to 64 bytes, even for 0 bytes, or NULL to fail the call. For a temporary,
   * output is -1. Other memory is the output at that position, with that shape, and is the
   * host's to free, whether the call succeeds or fails. */
  void *(*allocate)(void *context, size_t bytes, int64_t output, const int64_t *shape, size_t rank);
  /* Takes back a temporary. Each is released, whether the call succeeds or fails. */
  void (*release)(void *context, void *memory);
  /* Equal keys give equal random numbers. Count the calls in key[0], and put a seed of your own in
   * key[1] for the operators that were built with none. */
  uint64_t key[2];
} tk_host;

#endif

#define @NAME@_INPUT_COUNT @inputs@
#define @NAME@_OUTPUT_COUNT @outputs@
#define @NAME@_DIM_COUNT @dims@
#define @NAME@_PARAMS_BYTES @params_bytes@
@legend@
/* Whether this processor can run the model. If not, @name@_run gives TK_ERROR_PROCESSOR. */
int @name@_supported(void);

/* Reads all of params, and returns 0 if they are this model's and match their checksum. Call it
 * once after loading them: @name@_run checks only their header. The arguments are as there. */
int32_t @name@_check_params(const void *params, size_t params_bytes);

/* The next three give SIZE_MAX if a size is negative or too large. */

/* The arena of a call on the calling thread alone. */
size_t @name@_arena_bytes(const int64_t *dims);
/* What to add to the arena for each further worker. */
size_t @name@_worker_bytes(const int64_t *dims);
/* 0 for an output whose size depends on data. */
size_t @name@_output_bytes(size_t output, const int64_t *dims);

/* Writes each size, or -1 where it depends on data, and returns the rank. */
size_t @name@_output_shape(size_t output, const int64_t *dims, int64_t *shape);

/* Runs the model, and returns 0 on success. Any number of threads may call at once.
 *
 * outputs: they overlap no input and no other output, but for a state.
 * params:  @params@.
 * arena:   aligned to 64 bytes, this call's own, and of any contents.
 * host:    NULL runs it on the calling thread. */
int32_t @name@_run(const void *const *inputs, void *const *outputs, const int64_t *dims,
    const void *params, size_t params_bytes, void *arena, const struct tk_host *host);

/* The message for a status. It is never NULL, and is not to be freed. */
const char *@name@_error(int32_t status);

#ifdef __cplusplus
}
#endif

#endif
