#include "tests/support/harness.h"

#include "tests/support/filter.h"

#include <ftw.h>
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* More failures than this in one test only repeat the first. */
#define MAX_REPORTS 8

/* Something that the end of the test frees. */
typedef struct held {
    struct held *next;
    void *host, *device;
    tess_mesh *mesh;
} held;

static struct {
    tess_context *context;
    tess_device device;
    MPI_Comm verdicts; /* the harness's own, so that it works when a context has failed */
    int rank, size;
    int failures;
    size_t skips;
    held *held;
    char folder[PATH_MAX];
} suite = {.size = 1};

tess_context *test_context(void) {
    return suite.context;
}

tess_stream *test_stream(void) {
    return tess_context_stream(suite.context);
}

int32_t test_rank(void) {
    return suite.rank;
}

int32_t test_size(void) {
    return suite.size;
}

tess_device test_device(void) {
    return suite.device;
}

static __attribute__((noreturn)) void end_job(const char *why) {
    fprintf(stderr, "rank %d: %s: %s\n", suite.rank, why, tess_error_message());
    if (suite.size > 1) MPI_Abort(suite.verdicts, 1);
    abort();
}

static void must(tess_status status) {
    if (status != TESS_OK) end_job("the test harness failed");
}

#ifdef __SANITIZE_THREAD__
/* Whichever thread polls MPI fills every thread's receive buffers, and then signals with atomics
 * that ThreadSanitizer cannot see. tsan.supp covers such a write only until its stack is forgotten.
 */
void AnnotateIgnoreWritesBegin(const char *file, int line);
void AnnotateIgnoreWritesEnd(const char *file, int line);

int MPI_Test(MPI_Request *request, int *done, MPI_Status *status) {
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    const int code = PMPI_Test(request, done, status);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    return code;
}

int MPI_Testany(int count, MPI_Request requests[], int *index, int *done, MPI_Status *status) {
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    const int code = PMPI_Testany(count, requests, index, done, status);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    return code;
}

int MPI_Iprobe(int source, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    const int code = PMPI_Iprobe(source, tag, comm, found, status);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    return code;
}
#endif

/* Sleeps while it waits, since suites run more ranks than there are cores. */
static bool any_rank(bool here) {
    int value = here, done = 0;
    if (suite.size == 1) return here;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, suite.verdicts, &request);
    for (int polls = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done; polls++) {
        if (polls > 100) nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    }
    return value;
}

bool test_expect(bool passed, const char *file, int line, const char *format, ...) {
    if (passed || suite.failures++ >= MAX_REPORTS) return passed;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: rank %d of %d: failed: %s\n", file, line, suite.rank, suite.size, text);
    return false;
}

bool test_expect_status(tess_status found, tess_status expected, const char *text, const char *file,
                        int line, const char *call) {
    const char *message = found == TESS_OK ? "" : tess_error_message();
    return test_expect(found == expected && (!text || strstr(message, text)), file, line,
                       "%s\n  expected %s \"%s\"\n  found %s \"%s\"", call,
                       tess_status_name(expected), text ? text : "", tess_status_name(found),
                       message);
}

bool test_expect_near(double found, double expected, double tolerance, const char *file, int line,
                      const char *what) {
    return test_expect(found == expected || fabs(found - expected) <= tolerance, file, line,
                       "%s is %.9g, not within %g of %.9g", what, found, tolerance, expected);
}

static __attribute__((noreturn)) void leave_failed(const char *file, int line) {
    suite.failures = 0;
    _fail(file, line);
    abort();
}

void test_share_verdict(const char *file, int line) {
    if (any_rank(suite.failures > 0)) leave_failed(file, line);
}

void test_fail_all(void) {
    any_rank(true);
    leave_failed(__FILE__, __LINE__);
}

void test_skip(const char *file, int line) {
    suite.skips++;
    _skip(file, line);
    abort();
}

/* Bit n of `fitting` stands for a job of n ranks. Suites.cmake gives its sizes in the same way. */
void test_need_size(uint32_t fitting, const char *file, int line) {
    if (suite.size < 32 && fitting >> suite.size & 1) return;
    const char *sizes = getenv("TESSERA_TEST_SIZES");
    if (!sizes || fitting & strtoul(sizes, NULL, 10)) test_skip(file, line);
    test_expect(false, file, line, "no run of this suite on this back end has the ranks for it");
    leave_failed(file, line);
}

static held *hold(void) {
    held *item = calloc(1, sizeof *item);
    if (!item) end_job("out of memory");
    item->next = suite.held;
    return suite.held = item;
}

void *test_host(size_t bytes) {
    held *item = hold();
    item->host = calloc(1, bytes + 1);
    if (!item->host) end_job("out of memory");
    return item->host;
}

void *test_to_device(const void *host, size_t bytes) {
    held *item = hold();
    must(tess_memory_alloc(suite.context, TESS_MEMORY_DEVICE, bytes, &item->device));
    if (!host) host = memset(test_host(bytes), 0xFF, bytes);
    must(tess_op_upload(test_stream(), item->device, host, bytes));
    return item->device;
}

void *test_to_host(const void *device, size_t bytes) {
    void *host = test_host(bytes);
    must(tess_op_download(test_stream(), host, device, bytes));
    return host;
}

tess_mesh *test_mesh(int64_t dp, int64_t tp) {
    held *item = hold();
    must(tess_mesh_create(suite.context, (tess_axis[]){{"dp", dp}, {"tp", tp}}, 2, NULL,
                          &item->mesh));
    return item->mesh;
}

const char *test_path(const char *name) {
    if (!*suite.folder) {
        const char *root = getenv("TMPDIR");
        snprintf(suite.folder, sizeof suite.folder, "%s/tessera-test-XXXXXX", root ? root : "/tmp");
        if (suite.rank == 0 && !mkdtemp(suite.folder)) end_job("cannot make a temporary folder");
        if (suite.size > 1)
            MPI_Bcast(suite.folder, sizeof suite.folder, MPI_CHAR, 0, suite.verdicts);
    }
    const size_t bytes = strlen(suite.folder) + strlen(name) + 2;
    char *path = test_host(bytes);
    snprintf(path, bytes, "%s/%s", suite.folder, name);
    return path;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    return remove(path);
}

int test_teardown(void **state) {
    EXPECT_OK(tess_context_sync(suite.context));
    const bool failed = any_rank(suite.failures > 0);
    suite.failures = 0;
    while (suite.held) {
        held *item = suite.held;
        suite.held = item->next;
        tess_mesh_release(&item->mesh);
        tess_memory_free(suite.context, item->device);
        free(item->host);
        free(item);
    }
    if (*suite.folder && suite.rank == 0)
        nftw(suite.folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    *suite.folder = '\0';
    return failed ? -1 : 0;
}

int test_run(const char *name, const struct CMUnitTest *tests, size_t count) {
    const bool launched = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE");
    if (launched) {
        int provided;
        MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
        MPI_Comm_dup(MPI_COMM_WORLD, &suite.verdicts);
        MPI_Comm_rank(suite.verdicts, &suite.rank);
        MPI_Comm_size(suite.verdicts, &suite.size);
    }
    if (suite.rank > 0 && !freopen("/dev/null", "w", stdout)) end_job("cannot silence the rank");
    const char *device = getenv("TESSERA_TEST_DEVICE");
    suite.device = device && strcmp(device, "cuda") == 0 ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU;

    const tess_context_opts opts = TESS_CONTEXT_OPTS(.device = suite.device);
    must(tess_context_create(&opts, &suite.context));
    size_t picked = 0;
    const int failed = test_run_picked(name, tests, count, &picked);
    must(tess_context_destroy(&suite.context));
    if (launched) {
        MPI_Comm_free(&suite.verdicts);
        MPI_Finalize();
    }
    return failed ? 1 : suite.skips == picked ? 77 : 0;
}
