/* Threads and memory. Workers draw tasks from one counter, so a core that is busy elsewhere holds up no other. */
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

/* The signature of GOMP_parallel. Python hands over the one in torch's own OpenMP runtime: linking with -fopenmp could
 * load a second runtime, whose threads would fight torch's for the cores, or abort the process. */
typedef void (*Launch)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
typedef void (*Task)(const void *job, i64 index, void *scratch);

typedef struct {
    Task task;
    const void *job;
    i64 count, scratch_bytes, next;
} Team;

static Launch launch;

static void *align(void *memory) { return (void *)ROUND_UP((uintptr_t)memory, 64); }

static void work(void *data) {
    Team *team = data;
    void *memory = malloc(team->scratch_bytes + 64);
    if (!memory) return; /* the others take its share */
    for (i64 index; (index = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->count;)
        team->task(team->job, index, align(memory));
    free(memory);
}

/* Runs tasks 0 to count - 1. Returns 1 if memory ran out, else 0. */
static int run(Task task, const void *job, i64 count, i64 scratch_bytes, i64 threads) {
    Team team = {task, job, count, scratch_bytes, 0};
    /* Always the whole team: OpenMP ends the threads that a smaller one leaves over, and must then start them again. */
    if (threads > 1 && count > 1 && launch)
        launch(work, &team, threads, 0);
    else
        work(&team);
    return team.next < count;
}

/* A fresh result faults in page by page, which can cost as much as computing it. Large pages fault 512 times less. */
static void prefer_large_pages(void *start, i64 bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 2 << 20;
    uintptr_t first = ROUND_UP((uintptr_t)start, page), last = ((uintptr_t)start + bytes) / page * page;
    if (first < last) madvise((void *)first, last - first, MADV_HUGEPAGE);
#endif
}

static i64 level2_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    i64 found = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (found > 0) return found;
#endif
    return (LANES == 16 ? 1024 : 512) << 10;
}
