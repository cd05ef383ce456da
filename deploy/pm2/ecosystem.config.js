// Copy this next to your .env, activate the environment that has swarm-node, and run
//   pm2 start ecosystem.config.js
module.exports = {
  apps: [
    {
      name: "swarm-miner",
      script: "swarm-node",
      args: "run --role miner --require-run",
      interpreter: "none",
      cwd: __dirname,
      // A node may take minutes to save its state, and pm2 would kill it after 1.6 s.
      kill_timeout: 300000,
      exp_backoff_restart_delay: 5000,
      // The parser has refused a flag, and would again.
      stop_exit_codes: [2],
    },
  ],
};
