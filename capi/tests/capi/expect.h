/* What the test programs check with. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensorkiln.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) expect(call, NULL, __LINE__)
#define FAILS(call, cause) expect(call, cause, __LINE__)

static void expect(tk_error *error, const char *cause, int line) {
  if (cause ? !error || !strstr(tk_error_message(error), cause) : error != NULL) {
    fprintf(stderr, "line %d: %s\n", line, tk_error_message(error));
    exit(1);
  }
  tk_error_free(error);
}
