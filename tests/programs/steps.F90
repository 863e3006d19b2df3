! Uneven steps through one of MPI's Fortran bindings: -DMPIF_H, -DUSE_MPI or -DUSE_MPI_F08.
program steps
#if defined(USE_MPI_F08)
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  implicit none
#if defined(MPIF_H)
  include 'mpif.h'
#endif
  integer, parameter :: count = 80
  integer :: error, rank, step, total, checksum
  double precision :: start, before, in_mpi

  call MPI_Init(error)
  start = MPI_Wtime()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  in_mpi = 0
  checksum = 0
  do step = 1, count
    before = MPI_Wtime()
    do while (MPI_Wtime() < before + merge(0.01d0, 0.003d0, rank == 0))
    end do
    before = MPI_Wtime()
    call MPI_Allreduce(step, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    in_mpi = in_mpi + MPI_Wtime() - before
    checksum = checksum + total
  end do
  print '(a,i0,2(a,f0.6),2(a,i0))', 'truth rank=', rank, ' elapsed=', MPI_Wtime() - start, &
    ' mpi=', in_mpi, ' calls=', count + 1, ' checksum=', checksum
  call MPI_Finalize(error)
end program steps
