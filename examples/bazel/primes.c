#include "primes.h"

unsigned long smallest_factor(unsigned long n) {
  for (unsigned long factor = 2; factor <= n / factor; factor++) {
    if (n % factor == 0) return factor;
  }
  return n;
}
