#pragma once
#include <cstdlib>
inline int tune(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}
