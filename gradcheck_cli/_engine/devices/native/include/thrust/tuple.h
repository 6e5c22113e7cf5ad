// Thrust's tuples and pairs. Its algorithms are not simulated.
#pragma once
#include <tuple>

namespace thrust {
using std::get, std::make_pair, std::make_tuple, std::pair, std::swap, std::tie, std::tuple;
}
