// Preloaded into mpirun, which has no setting for the address that it listens on. It makes that loopback.

#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    if (address->sa_family == AF_INET) {
        struct sockaddr_in loopback = *(const struct sockaddr_in *)address;
        loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, socket, &loopback, sizeof loopback);
    }
    if (address->sa_family == AF_INET6) {
        struct sockaddr_in6 loopback = *(const struct sockaddr_in6 *)address;
        loopback.sin6_addr = in6addr_loopback;
        return syscall(SYS_bind, socket, &loopback, sizeof loopback);
    }
    return syscall(SYS_bind, socket, address, length);
}
