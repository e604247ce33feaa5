from mcp_evalenv.cli import main

main()
