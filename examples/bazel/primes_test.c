#include "primes.h"

#include <assert.h>
#include <stdio.h>

int main(void) {
  assert(smallest_factor(2) == 2);
  assert(smallest_factor(49) == 7);
  assert(smallest_factor(97) == 97);
  puts("3 checks passed");
  return 0;
}
