/* The only program of the test images: prints how it was started. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words) {
    char folder[4096];
    const char *greeting = getenv("GREETING");
    printf("%u:%u %s %s", getuid(), getgid(), getcwd(folder, sizeof folder), greeting ? greeting : "unset");
    for (int index = 1; index < count; index++)
        printf(" %s", words[index]);
    return puts("") < 0;
}
