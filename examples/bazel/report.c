#include "report.h"

#include <stdio.h>

#include "primes.h"

void print_factors(unsigned long n) {
  printf("%lu:", n);
  while (n > 1) {
    unsigned long factor = smallest_factor(n);
    printf(" %lu", factor);
    n /= factor;
  }
  printf("\n");
}
