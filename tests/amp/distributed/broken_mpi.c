// Preloaded into a rank. It spoils the call that moves gradients, so that MPI itself reports an error.

#include <mpi.h>

int MPI_Ialltoallv(const void *from, const int sent[], const int sent_at[], MPI_Datatype sent_type, void *to, const int received[],
                   const int received_at[], MPI_Datatype received_type, MPI_Comm comm, MPI_Request *request) {
    return PMPI_Ialltoallv(from, sent, sent_at, MPI_DATATYPE_NULL, to, received, received_at, received_type, comm, request);
}
