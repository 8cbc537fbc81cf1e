from trl_agents.cli import main

main()
