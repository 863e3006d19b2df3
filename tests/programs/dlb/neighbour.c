/* A process with the DLB library beside others, which does as its standard input says, a line at a time:
 *   neighbour [CPU]    owns CPU, or none, or without an argument only attaches
 * It answers each line with one. */
#define _GNU_SOURCE
#include <dlb.h>
#include <dlb_drom.h>
#include <dlb_talp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long answer(const char *verb, int number, const char *text) {
    cpu_set_t mask;
    int count = 0, pids[64];
    double mpi = 0, useful = 0;
    if (!strcmp(verb, "lend")) return DLB_LendCpu(number);
    if (!strcmp(verb, "borrow")) return DLB_BorrowCpu(number);
    if (!strcmp(verb, "reclaim")) return DLB_ReclaimCpu(number);
    if (!strcmp(verb, "return")) return DLB_ReturnCpu(number);
    if (!strcmp(verb, "set")) return DLB_DROM_SetProcessMaskStr(number, text, 0);
    if (!strcmp(verb, "poll")) return DLB_PollDROM(&count, &mask) ? -1 : (long)mask.__bits[0];
    if (!strcmp(verb, "mask")) return DLB_DROM_GetProcessMask(number, &mask, 0) < 0 ? -1 : (long)mask.__bits[0];
    if (!strcmp(verb, "waits")) return DLB_TALP_GetTimes(number, &mpi, &useful) ? -1 : mpi > useful;
    return DLB_DROM_GetPidList(pids, &count, 64) ? -1 : count;
}

int main(int argc, char **argv) {
    cpu_set_t own;
    char line[128];
    CPU_ZERO(&own);
    if (argc > 1 && strcmp(argv[1], "none")) CPU_SET(atoi(argv[1]), &own);
    if (argc > 1 ? DLB_Init(0, &own, "--lewi --drom") : DLB_DROM_Attach()) return 1;
    while (fgets(line, sizeof line, stdin)) {
        char verb[16] = "", text[64] = "";
        int number = 0;
        sscanf(line, "%15s %d %63s", verb, &number, text);
        dprintf(1, "%ld\n", answer(verb, number, text));
    }
    return argc > 1 ? DLB_Finalize() : DLB_DROM_Detach();
}
