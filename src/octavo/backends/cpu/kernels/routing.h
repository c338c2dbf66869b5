// The routing ops, which cpu/routing.py mirrors. RoutingRule in backends/routing.py says what they compute.
#pragma once
#include "octavo.h"

typedef enum { SCORE_SOFTMAX, SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS } Scoring;

typedef struct {
  Rows logits, expert_ids, out;  // expert_ids.data may be NULL
  const float *bias;             // or NULL
  int32_t scoring, top_k, groups, top_groups, normalise;
  float eps, scaling;
} RouteArguments;

typedef struct {
  Rows x, logit, residual, out;  // residual.data may be NULL
} GateArguments;

EXPORT int octavo_route(Pool *pool, const void *route_arguments);
EXPORT int octavo_sigmoid_gate(Pool *pool, const void *gate_arguments);
