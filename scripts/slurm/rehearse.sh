#!/usr/bin/env bash
# A run of two tasks under a real Slurm of one node, on loopback: the signal before the time limit,
# a requeue and a resume. It must end with the numbers of a run that never stopped.
# Run it as root, with Debian's slurm-wlm and munge, and with a python that has jshard.
set -euo pipefail
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
mkdir state spool
export SLURM_CONF=$work/slurm.conf JAX_PLATFORMS=cpu
trap 'scancel --user=root || true; kill $(jobs -p); wait; rm -rf "$work"' EXIT

cat > slurm.conf <<CONF
ClusterName=rehearsal
SlurmctldHost=$(hostname --short)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=5
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
CONF
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket munge.socket --pid-file munge.pid \
  --seed-file munge.seed > munge.log 2>&1 &
until [ -S munge.socket ]; do sleep 0.2; done
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D -N localhost > slurmd.log 2>&1 &

cat > run.toml <<CONF
layers = 1
batch = 8
seq = 32
steps = 1_000_000
schedule = "constant"
warmup-steps = 0
cpu-devices = 1
plot = false
CONF
# The manual's script, with a short limit. It is requeued only once.
cat > job.sh <<'JOB'
#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=2
#SBATCH --signal=TERM@30
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=job.log

export JAX_COORDINATOR_PORT=16819 JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:16819
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || more=(--steps $(($(wc -l < run/metrics.jsonl) + 20)))
srun python -m jshard train --config run.toml --out run "${more[@]}"
if [ $? = 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
JOB
timeout 60 bash -c 'until sinfo --noheader 2> /dev/null | grep -q idle; do sleep 1; done' \
  || { tail ./*.log; exit 1; }
sbatch job.sh
timeout 600 bash -c 'while squeue --noheader | grep -q .; do sleep 2; done'
grep -v '^step' job.log

grep -q "in 2 processes" job.log
grep -q "Stopped by SIGTERM" job.log
grep -q "Resuming from the checkpoint" job.log
python -m jshard train --config run.toml --out whole --processes 2 \
  --steps "$(wc -l < run/metrics.jsonl)" 2> whole.log
cmp <(grep -o '"loss": [^,]*' run/metrics.jsonl) <(grep -o '"loss": [^,]*' whole/metrics.jsonl)
echo "The requeued run has the losses of one that never stopped."
