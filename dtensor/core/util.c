#include "dtensor/core/util.h"
