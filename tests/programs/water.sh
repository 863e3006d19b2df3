# shellcheck shell=bash
# Makes water.tpr for GROMACS: a slab of water, five sixths of it in the lower half of its box.
set -e
gmx() { command gmx -quiet -nobackup "$@"; }
printf '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spce.itp"\n[ system ]\nWater\n[ molecules ]\n' >water.top
gmx solvate -cs spc216.gro -box 6 6 6 -o slab.gro -p water.top
gmx editconf -f slab.gro -box 6 6 14 -center 3 3 5 -o water.gro
cat >water.mdp <<MDP
integrator = md
dt = 0.001
nsteps = 300
coulombtype = reaction-field
rcoulomb = 1.2
rvdw = 1.2
constraints = h-bonds
gen-vel = yes
gen-seed = 1
MDP
gmx grompp -f water.mdp -c water.gro -p water.top -o water.tpr -maxwarn 2
