/* A simulator with its own main. It starts Python once, to get the kernel's address, and then calls only the kernel.
 *
 *   cc examples/c_simulator.c -o simulator -I "$(python -c 'from rtbcore.c_api import HEADER; print(HEADER.parent)')" \
 *      $(python3-config --includes --ldflags --embed) -lm
 *   ./simulator "$(command -v python)"
 *
 * Its argument is the Python in which rtb is installed. python3-config must be of the same version.
 */
#include <Python.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "rtb.h"

enum { EPISODES = 100, AUCTIONS = 10000 /* in an episode */, BUDGET = 2000000 /* ticks */ };

static void start_python(const char *executable) {
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.install_signal_handlers = 0; /* Ctrl-C stays the host's */
    /* By its executable, Python finds a virtual environment's packages. */
    PyStatus status = PyConfig_SetBytesString(&config, &config.executable, executable);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) Py_ExitStatusException(status);
}

/* It is valid while Python lives, so Python is never finalised. */
static rtb_episode_fn load_kernel(void) {
    PyObject *module = PyImport_ImportModule("rtbcore.c_api");
    PyObject *address = module ? PyObject_CallMethod(module, "episode_address", NULL) : NULL;
    if (!address) {
        PyErr_Print();
        exit(EXIT_FAILURE);
    }
    rtb_episode_fn kernel = (rtb_episode_fn)PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    Py_DECREF(module);
    return kernel;
}

static double uniform(void) { return (rand() + 0.5) / (RAND_MAX + 1.0); }

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s PATH_OF_PYTHON\n", argv[0]);
        return EXIT_FAILURE;
    }
    start_python(argv[1]);
    rtb_episode_fn episode = load_kernel();
    PyEval_SaveThread(); /* the kernel needs no GIL */

    static float pctr[AUCTIONS];
    static int32_t price[AUCTIONS];
    static uint8_t click[AUCTIONS];
    int64_t budget_left = BUDGET;
    int64_t clicks = 0;
    double lam = 5e-5;
    for (int t = 0; t < EPISODES; t++) {
        for (int i = 0; i < AUCTIONS; i++) {
            pctr[i] = (float)(-0.001 * log(uniform()));
            price[i] = (int32_t)(1 - 70 * log(uniform()));
            click[i] = uniform() < pctr[i];
        }
        rtb_outcome outcome;
        int32_t status = episode(pctr, price, click, AUCTIONS, lam, budget_left, NULL, &outcome);
        if (status != RTB_OK) {
            fprintf(stderr, "the kernel returned status %d\n", status);
            return EXIT_FAILURE;
        }
        budget_left = outcome.budget_left;
        clicks += outcome.clicks;

        /* Spend is roughly proportional to 1 / lam^2, so this update spends the remaining budget. */
        double spend_at_this_rate = (double)outcome.cost * (EPISODES - 1 - t);
        lam *= sqrt((spend_at_this_rate + 1) / (budget_left + 1));
    }
    printf("Simulated flight: %lld clicks, and spent %.1f%%\n", (long long)clicks, 100 - 100.0 * budget_left / BUDGET);
    return EXIT_SUCCESS;
}
