/* I/O of known amounts through each layer, timed by the program too.
 *
 *   files PHASE...                 posix, mpiio, many, killed; with -DLIBRARIES also pnetcdf, hdf5
 *   files loop LAYER COUNT BYTES WORK_US    COUNT writes through a layer, with work between them
 */
#define _GNU_SOURCE
#include "truth.h"
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef LIBRARIES
#include <hdf5.h>
#include <pnetcdf.h>
#endif

enum { MIB = 1 << 20, BLOCK = 4 * MIB, DOUBLES = BLOCK / 8, BLOCKS = 8 };

static struct truth truth;
static int ranks;
static double data[DOUBLES];
/* The time of the calls that write, and that in define mode. */
static double writing, defining;

static void check(int is_sound, const char *call) {
    if (!is_sound) {
        fprintf(stderr, "failed: %s\n", call);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}
#define CHECK(condition) check(condition, #condition)
#define WRITE(condition)           \
    do {                           \
        double before = now();     \
        CHECK(condition);          \
        writing += now() - before; \
    } while (0)

static int own_file(const char *stem, int number) {
    char name[64];
    snprintf(name, sizeof name, "%s-%d-%d.dat", stem, truth.rank, number);
    int file = open(name, O_CREAT | O_RDWR | O_TRUNC, 0644);
    CHECK(file >= 0);
    return file;
}

static void posix(void) {
    int file = own_file("own", 0);
    for (int block = 0; block < BLOCKS; block++)
        WRITE(write(file, data, BLOCK) == BLOCK);
    CHECK(fsync(file) == 0 && lseek(file, 0, SEEK_SET) == 0);
    for (int page = 0; page < 100; page++)
        CHECK(read(file, data, 4096) == 4096);
    /* These skip ahead, and the last goes back. */
    for (int jump = 1; jump <= 5; jump++)
        CHECK(pread(file, data, 100, jump % 5 * MIB) == 100);
    CHECK(pwrite(file, data, 1, -2) < 0 && close(file) == 0);
}

static void many(void) {
    for (int number = 0; number < 1100; number++) {
        int file = own_file("many", number);
        CHECK(write(file, data, 10) == 10 && close(file) == 0);
    }
}

static void killed(void) {
    int file = own_file("last", 0);
    CHECK(write(file, data, MIB) == MIB);
    MPI_Barrier(MPI_COMM_WORLD);
    raise(SIGKILL);
}

static MPI_File shared_file(void) {
    MPI_File file;
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR;
    CHECK(MPI_File_open(MPI_COMM_WORLD, "shared.dat", mode, MPI_INFO_NULL, &file) == 0);
    return file;
}

static void mpiio(void) {
    MPI_File file = shared_file();
    MPI_Datatype row;
    MPI_Request request;
    MPI_Type_contiguous(128, MPI_DOUBLE, &row);
    MPI_Type_commit(&row);
    MPI_Offset own = (MPI_Offset)truth.rank * BLOCK;
    for (int block = 0; block < BLOCKS; block++) {
        MPI_Offset at = own + (MPI_Offset)block * ranks * BLOCK;
        WRITE(MPI_File_write_at_all(file, at, data, BLOCK / 1024, row, MPI_STATUS_IGNORE) == 0);
    }
    for (int time = 0; time < 3; time++)
        CHECK(MPI_File_read_at(file, own, data, 500, MPI_INT, MPI_STATUS_IGNORE) == 0);
    CHECK(MPI_File_iread_at(file, own, data, 50, MPI_SHORT, &request) == 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(MPI_File_read_at_all_begin(file, own, data, 1, row) == 0);
    CHECK(MPI_File_read_at_all_end(file, data, MPI_STATUS_IGNORE) == 0);
    CHECK(MPI_File_sync(file) == 0 && MPI_File_close(&file) == 0);
}

#ifdef LIBRARIES
/* A file in data mode, with one variable that has `length` doubles for each rank. */
static int netcdf_file(MPI_Offset length, double seconds, int *variable) {
    int file, dimension;
    CHECK(ncmpi_create(MPI_COMM_WORLD, "fields.nc", NC_CLOBBER | NC_64BIT_DATA, MPI_INFO_NULL, &file) == 0);
    double created = now();
    CHECK(ncmpi_def_dim(file, "x", length * ranks, &dimension) == 0);
    CHECK(ncmpi_def_var(file, "p", NC_DOUBLE, 1, &dimension, variable) == 0);
    work_until(created + seconds);
    CHECK(ncmpi_enddef(file) == 0);
    defining += now() - created;
    return file;
}

static void pnetcdf(void) {
    int variable, requests[2], file = netcdf_file((MPI_Offset)DOUBLES * BLOCKS, 0.2, &variable);
    MPI_Offset start, count = DOUBLES;
    for (int block = 0; block < BLOCKS; block++) {
        start = ((MPI_Offset)block * ranks + truth.rank) * DOUBLES;
        WRITE(ncmpi_put_vara_double_all(file, variable, &start, &count, data) == 0);
    }
    count = DOUBLES / 2;
    for (int half = 0; half < 2; half++, start += count)
        CHECK(ncmpi_iget_vara_double(file, variable, &start, &count, data + half * count, &requests[half]) == 0);
    CHECK(ncmpi_wait_all(file, 2, requests, NULL) == 0 && ncmpi_redef(file) == 0);
    double again = now();
    work_until(again + 0.1);
    CHECK(ncmpi_enddef(file) == 0);
    defining += now() - again;
    CHECK(ncmpi_close(file) == 0);
}

struct table {
    hid_t file, group, dataset, space, memory, transfer;
    hsize_t count;
};

static struct table hdf5_table(hsize_t length, hsize_t count) {
    struct table it = {.count = count, .transfer = H5Pcreate(H5P_DATASET_XFER)};
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
    H5Pset_dxpl_mpio(it.transfer, H5FD_MPIO_COLLECTIVE);
    length *= ranks;
    it.space = H5Screate_simple(1, &length, NULL);
    it.memory = H5Screate_simple(1, &count, NULL);
    it.file = H5Fcreate("fields.h5", H5F_ACC_TRUNC, H5P_DEFAULT, access);
    it.group = H5Gcreate2(it.file, "step", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    it.dataset = H5Dcreate2(it.group, "p", H5T_NATIVE_DOUBLE, it.space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    CHECK(it.dataset >= 0 && H5Pclose(access) >= 0);
    return it;
}

static void hdf5_write(const struct table *it, long block) {
    hsize_t start = (block * ranks + truth.rank) * it->count;
    H5Sselect_hyperslab(it->space, H5S_SELECT_SET, &start, NULL, &it->count, NULL);
    WRITE(H5Dwrite(it->dataset, H5T_NATIVE_DOUBLE, it->memory, it->space, it->transfer, data) >= 0);
}

static void hdf5_close(const struct table *it) {
    CHECK(H5Dclose(it->dataset) >= 0 && H5Gclose(it->group) >= 0 && H5Fclose(it->file) >= 0);
}

static void hdf5(void) {
    struct table it = hdf5_table((hsize_t)DOUBLES * BLOCKS, DOUBLES);
    for (int block = 0; block < BLOCKS; block++)
        hdf5_write(&it, block);
    CHECK(H5Dclose(it.dataset) >= 0 && H5Fflush(it.file, H5F_SCOPE_LOCAL) >= 0);
    it.dataset = H5Dopen2(it.file, "/step/p", H5P_DEFAULT);
    for (int time = 0; time < 3; time++)
        CHECK(H5Dread(it.dataset, H5T_NATIVE_DOUBLE, it.memory, it.space, it.transfer, data) >= 0);
    hdf5_close(&it);
}
#endif

/* The writes go round 64 places, so that the file stays in the page cache. */
#define LOOP(write)                                  \
    for (long index = 0; index < count; index++) {   \
        long block = index % 64;                     \
        if (work > 0)                                \
            work_until(now() + work);                \
        write;                                       \
    }

static void loop(const char *layer, long count, long bytes, double work) {
    if (strcmp(layer, "posix") == 0) {
        int file = own_file("loop", 0);
        LOOP(CHECK(pwrite(file, data, bytes, block * bytes) == bytes))
        CHECK(close(file) == 0);
    } else if (strcmp(layer, "mpiio") == 0) {
        MPI_File file = shared_file();
        LOOP(CHECK(MPI_File_write_at(file, (block * ranks + truth.rank) * bytes, data, bytes, MPI_BYTE, MPI_STATUS_IGNORE) == 0))
        CHECK(MPI_File_close(&file) == 0);
#ifdef LIBRARIES
    } else if (strcmp(layer, "pnetcdf") == 0) {
        MPI_Offset start, doubles = bytes / 8;
        int variable, file = netcdf_file(64 * doubles, 0, &variable);
        LOOP(start = (block * ranks + truth.rank) * doubles;
             CHECK(ncmpi_put_vara_double_all(file, variable, &start, &doubles, data) == 0))
        CHECK(ncmpi_close(file) == 0);
    } else {
        struct table it = hdf5_table(64 * bytes / 8, bytes / 8);
        LOOP(hdf5_write(&it, block))
        hdf5_close(&it);
#endif
    }
}

static const struct {
    const char *name;
    void (*run)(void);
} PHASES[] = {
    {"posix", posix},     {"mpiio", mpiio}, {"many", many}, {"killed", killed},
#ifdef LIBRARIES
    {"pnetcdf", pnetcdf}, {"hdf5", hdf5},
#endif
};

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    begin(&truth);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc == 6 && strcmp(argv[1], "loop") == 0)
        loop(argv[2], atol(argv[3]), atol(argv[4]), atof(argv[5]) / 1e6);
    else
        for (int word = 1; word < argc; word++)
            for (size_t phase = 0; phase < sizeof PHASES / sizeof *PHASES; phase++)
                if (strcmp(argv[word], PHASES[phase].name) == 0)
                    PHASES[phase].run();
    printf("truth rank=%d elapsed=%.6f writing=%.6f defining=%.6f\n", truth.rank, now() - truth.start, writing, defining);
    MPI_Finalize();
}
