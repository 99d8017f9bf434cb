#include <stdlib.h>

#include "report.h"

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) print_factors(strtoul(argv[i], NULL, 10));
  return 0;
}
