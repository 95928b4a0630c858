// Compares the tokens that a replay has received. `CheckArgs` mirrors the struct in token.rs.

struct CheckArgs {
    unsigned *tokens;
    volatile unsigned *gate;
    volatile unsigned *mismatched_rank;
    unsigned token_count, expected_token, first_rank;
};

// One thread runs it. It clears the tokens, so that the next replay cannot find stale ones.
__global__ void check_tokens(const CheckArgs args) {
    for (unsigned i = 0; i < args.token_count; i++) {
        if (args.tokens[i] != args.expected_token) {
            *args.gate = 0;
            *args.mismatched_rank = args.first_rank + i + 1;
        }
        args.tokens[i] = 0;
    }
    __threadfence_system();
}
