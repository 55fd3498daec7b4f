/* The episode kernel for C and C++ hosts. rtbcore.c_api.episode_address() is an rtb_episode_fn. */
#ifndef RTB_H
#define RTB_H

#include <stdint.h>

enum rtb_formula { RTB_LINEAR = 0, RTB_ORTB1 = 1, RTB_ORTB2 = 2 };

enum rtb_status {
    RTB_OK = 0,
    RTB_NULL_POINTER = 1, /* out is NULL, or a column is and count is not 0 */
    RTB_BAD_ARGUMENT = 2, /* count, lam, budget or terms are out of range */
    RTB_BAD_DATA = 3      /* a pCTR outside 0..1, a negative price, or a click above 1 */
};

typedef struct {
    int64_t formula;     /* an rtb_formula */
    double c;            /* of the ORTB formulas, in ticks */
    int64_t ties_win;    /* 1: a bid equal to the market price wins */
    int64_t cut;         /* 1: a bid above the remaining budget is clipped to it; 0: it is not placed */
    int64_t truncate;    /* 1: a bid is first rounded down to a whole tick */
    int64_t cap;         /* the maximum bid in ticks, at most 2^62 */
    int64_t first_price; /* 1: the winner pays its own bid, rounded down */
} rtb_terms;

#define RTB_DEFAULT_TERMS {RTB_LINEAR, 1.0, 1, 1, 0, INT64_C(1) << 62, 0}

typedef struct {
    int64_t impressions, clicks, cost;
    double value;
    int64_t budget_left;
} rtb_outcome;

/* Bids at lam on count auctions in order. terms may be NULL for the defaults. Returns an rtb_status, and writes
 * out only with RTB_OK. It needs no GIL, and any number of threads may call it at once. */
typedef int32_t (*rtb_episode_fn)(const float *pctr, const int32_t *price, const uint8_t *click, int64_t count,
                                  double lam, int64_t budget, const rtb_terms *terms, rtb_outcome *out);

#endif
