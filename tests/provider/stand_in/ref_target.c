// Preloaded before libmigraphx_c: whoever asks MIGraphX for its GPU target gets `ref`.
#define _GNU_SOURCE
#include <dlfcn.h>

static void *real(const char *name) { return dlsym(dlopen("libmigraphx_c.so.3", RTLD_NOW), name); }

int migraphx_target_create(void **target, const char *name) {
  int (*create)(void **, const char *) = real("migraphx_target_create");
  return create(target, "ref");
}

// `ref` has no streams.
int migraphx_program_run_async(void **results, void *program, void *parameters) {
  int (*run)(void **, void *, void *) = real("migraphx_program_run");
  return run(results, program, parameters);
}
