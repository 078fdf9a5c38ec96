# shellcheck shell=bash
# Lets Open MPI start jobs on this one host: as root, with more ranks than cores, and with each
# rank free to use its share of the cores. A setting that the caller has made stays.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=${OMPI_MCA_rmaps_base_oversubscribe-1}
export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy-none}
# The same two for Open MPI 5.
export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy-:oversubscribe}
export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy-none}
# One host needs neither ssh nor a search for network fabrics.
export OMPI_MCA_plm_rsh_agent=${OMPI_MCA_plm_rsh_agent-false} OMPI_MCA_pml=${OMPI_MCA_pml-ob1}
