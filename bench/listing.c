/* The episode loop of Yakovleva et al. as a plain scalar loop, under our default rules: the kernel's baseline. */
#include <math.h>
#include <stdint.h>

#define LISTING(name, formula)                                                                                \
    void name(const float *pctr, const uint16_t *price, const uint8_t *click, int64_t n, double lam, double c, \
              int64_t budget, double *out) {                                                                  \
        int64_t left = budget, wins = 0, clicks = 0;                                                          \
        double value = 0;                                                                                     \
        for (int64_t i = 0; i < n; i++) {                                                                     \
            double bid = formula;                                                                             \
            if (bid >= price[i] && price[i] <= left) {                                                        \
                left -= price[i];                                                                             \
                wins += 1;                                                                                    \
                clicks += click[i];                                                                           \
                value += pctr[i];                                                                             \
            }                                                                                                 \
        }                                                                                                     \
        out[0] = wins, out[1] = clicks, out[2] = budget - left, out[3] = value;                               \
    }

LISTING(linear, pctr[i] / lam)
LISTING(ortb1, sqrt(c / lam * pctr[i] + c * c) - c)
